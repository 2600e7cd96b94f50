"""Pictures and pages of a fitted learner."""

from typing import TYPE_CHECKING, Any

from duckopt.errors import DuckoptError
from duckopt.files import PathLike, write_text
from duckopt.learners.base.estimator import learner
from duckopt.learners.base.evaluator import Evaluator
from duckopt.model.heads import ClassHead

if TYPE_CHECKING:
    from duckopt.metrics.roc import Roc
    from duckopt.report.plot.picture import Picture

# A notebook shows as many levels as keep to this many leaves.
_NOTEBOOK_LEAVES = 32
# The SQL of more leaves would take seconds to compile, and nobody would read it.
_PAGE_SQL_LEAVES = 2_000


@learner
class Illustrator(Evaluator):
    """`tree` picks one of an ensemble's trees. A `path` ends in .svg, .png or .pdf."""

    def plot(
        self, path: PathLike | None = None, *, max_depth: int | None = None, tree: int = 0
    ) -> "Picture":
        """Draw the tree, down to `max_depth`."""
        from duckopt.report.nodes import member
        from duckopt.report.plot.diagram import Diagram, heading

        diagram = Diagram(member(self.model_, tree))
        return diagram.picture(*heading(self.model_, tree), max_depth).saved(path)

    def plot_importance(self, path: PathLike | None = None) -> "Picture":
        """Draw each feature's share of the fall in loss."""
        from duckopt.report.plot.charts import importance_chart

        return importance_chart(self.model_).saved(path)

    def plot_tuning(self, path: PathLike | None = None) -> "Picture":
        """Draw the validation loss by cp and by depth."""
        from duckopt.report.plot.charts import tuning_chart

        if (picture := tuning_chart(self.model_)) is None:
            raise DuckoptError("This model has no tuning curve: neither cp nor depth was tuned.")
        return picture.saved(path)

    def plot_learning(self, path: PathLike | None = None) -> "Picture":
        """Draw a boosted model's loss after each round."""
        from duckopt.report.plot.charts import learning_chart

        if (picture := learning_chart(self.model_)) is None:
            raise DuckoptError("This model has no learning curve: only boosting has rounds.")
        return picture.saved(path)

    def plot_roc(self, data: Any, path: PathLike | None = None, **options: Any) -> "Picture":
        """Draw what `roc_curve` gives for the same options."""
        from duckopt.report.plot.charts import roc_chart

        return roc_chart(self._rocs(data, **options)).saved(path)

    def roc_curve(
        self,
        data: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        label: Any = None,
        target: str | None = None,
    ) -> Any:
        """An Arrow table of ROC points: for `label`, the second of two classes, or each class."""
        from duckopt.metrics.roc import roc_table

        return roc_table(self._rocs(data, y, sample_weight, label, target))

    def _rocs(
        self,
        data: Any,
        y: Any = None,
        sample_weight: Any = None,
        label: Any = None,
        target: str | None = None,
    ) -> list["Roc"]:
        from duckopt.metrics.roc import roc_curves

        with self._measuring(data, {"y": y}, sample_weight) as metrics:
            return roc_curves(self.model_, metrics, label, target)

    def to_dot(self, *, tree: int = 0) -> str:
        """The tree in Graphviz's DOT language."""
        from duckopt.report.nodes import member
        from duckopt.report.plot.dot import dot_text

        return dot_text(member(self.model_, tree))

    def write_dot(self, path: PathLike, *, tree: int = 0) -> None:
        """Save `to_dot`."""
        write_text(path, self.to_dot(tree=tree) + "\n")

    def to_html(
        self,
        holdout: Any = None,
        *,
        sample_weight: Any = None,
        title: str | None = None,
        tree: int = 0,
        source: str = "source",
        dialect: str = "duckdb",
    ) -> str:
        """A page that needs no network. Labelled rows in `holdout` add their figures to it."""
        from duckopt.report.html.page import Report, page_html

        model = self.model_
        is_small = sum(len(one.leaves()) for one in model.trees) <= _PAGE_SQL_LEAVES
        sql = self.to_sql(source, dialect) if is_small else None
        measured = {} if holdout is None else self._measure_for_page(holdout, sample_weight)
        return page_html(Report(model, tree, title, sql, **measured))

    def write_html(self, path: PathLike, holdout: Any = None, **options: Any) -> None:
        """Save what `to_html` gives for the same options."""
        write_text(path, self.to_html(holdout, **options) + "\n")

    def _measure_for_page(self, data: Any, sample_weight: Any) -> dict[str, Any]:
        from duckopt.metrics.roc import roc_curves
        from duckopt.report.holdout import measure_holdout

        model = self.model_
        with self._measuring(data, {}, sample_weight) as metrics:
            figures = {"n_rows": metrics.unscored.n_rows, **metrics.report()}
            measured: dict[str, Any] = {"metrics": list(figures.items())}
            if not model.is_ensemble:
                measured["holdout"] = measure_holdout(model, metrics, 0.95)
            # There is an AUC exactly when the rows hold more than one class.
            if isinstance(model.heads[0], ClassHead) and figures.get("auc", -1) >= 0:
                measured["rocs"] = roc_curves(model, metrics, None, None)
        return measured

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        """In a notebook: a single tree's picture, or an ensemble's importances."""
        if not self.__sklearn_is_fitted__():
            return {"text/plain": repr(self)}
        from duckopt.report.plot.diagram import depth_for

        model = self.model_
        if model.is_ensemble:
            picture = self.plot_importance()
        else:
            picture = self.plot(max_depth=depth_for(model.trees[0], _NOTEBOOK_LEAVES))
        return {"text/plain": str(self), "image/svg+xml": picture.to_svg()}
