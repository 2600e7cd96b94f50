"""Reading a fitted learner, and explaining what it predicts."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

from duckopt.learners.base.estimator import learner
from duckopt.learners.base.illustrator import Illustrator

if TYPE_CHECKING:
    from duckopt.report.drift import Drift
    from duckopt.report.nodes import NodeView
    from duckopt.report.stability import Stability


@learner
class Explainer(Illustrator):
    """The model as text, rules and reasons. `tree` picks one of an ensemble's trees."""

    def __str__(self) -> str:
        from duckopt.report.text import describe

        return describe(self.model_) if self.__sklearn_is_fitted__() else repr(self)

    def rules(
        self,
        holdout: Any = None,
        y: Any = None,
        sample_weight: Any = None,
        *,
        confidence: float = 0.95,
    ) -> Any:
        """An Arrow table with a row per leaf: its id, its SQL condition, its rows and outputs.

        Labelled rows in `holdout` add their own figures, with confidence intervals.
        """
        from duckopt.report.rules import rules_table

        if holdout is None:
            return rules_table(self.model_)
        from duckopt.report.holdout import measure_holdout

        self._require_single_tree("rules with a holdout")
        with self._measuring(holdout, {"y": y}, sample_weight) as metrics:
            found = measure_holdout(self.model_, metrics, confidence)
        return found.beside(rules_table(self.model_))

    def nodes(self, *, tree: int = 0) -> list["NodeView"]:
        """Each node's split and statistics. A node's id is its place in the list."""
        from duckopt.report.nodes import member, node_views

        return node_views(member(self.model_, tree))

    def decision_path(self, data: Any, *, tree: int = 0) -> Any:
        """The nodes that each row passes: a sparse matrix of rows by nodes, as in scikit-learn.

        An Ibis table gives a lazy column of lists of ids.
        """
        from duckopt.predict.reasons.outputs import decision_paths
        from duckopt.report.nodes import member

        return decision_paths(member(self.model_, tree), data)

    def set_threshold(
        self, threshold: float, label: Any = None, *, target: str | None = None
    ) -> Self:
        """Predict `label` wherever its probability is at least `threshold`, until the next fit.

        `label` defaults to the second of two classes. `target` picks one of several tasks.
        """
        from duckopt.report.threshold import with_threshold

        return self._adopt(with_threshold(self.model_, threshold, label, target))

    def explain(
        self,
        data: Any,
        *,
        output: str | None = None,
        n_reasons: int | None = None,
        wording: Mapping[str, str] | None = None,
        rank: str = "largest",
        prefix: str = "",
    ) -> Any:
        """`predict_table` with each row's rule and ranked reasons, which add up to its prediction.

        `output` is the output column to explain. `wording` gives text by feature, in which
        `{condition}` stands for the row's condition. `rank` puts first the `largest`
        contributions, or those `raising` or `lowering` the output most.
        """
        from duckopt.predict.reasons.outputs import explained
        from duckopt.predict.reasons.ranking import Request

        return explained(self.model_, data, Request(output, n_reasons, wording, rank, prefix))

    def explain_sql(self, source: str, dialect: str = "duckdb", **options: Any) -> str:
        """The SELECT that gives `explain`, with the same options, of the table named `source`."""
        from duckopt.predict.reasons.ranking import Request
        from duckopt.predict.reasons.sql import explaining_sql
        from duckopt.predict.sql.statements import table_named
        from duckopt.sqlgen.dialects import dialect_named

        request = Request(**options)
        return explaining_sql(self.model_, table_named(source), dialect_named(dialect), request)

    def stability(self, tolerance: float = 0.05) -> "Stability":
        """How often each feature and split appears among the near-best trees, and the next best.

        Near is within `tolerance` of the objective. An ensemble counts over its own trees.
        """
        from duckopt.report.stability import measure_stability

        return measure_stability(self.model_, tolerance, lambda one: self.with_params()._adopt(one))

    def drift(self, data: Any, *, tree: int = 0) -> "Drift":
        """The leaves' shares of new rows against training, and the population stability index."""
        from duckopt.io.sources import open_source
        from duckopt.predict.outputs import feature_types, match_columns
        from duckopt.report.drift import measure_drift
        from duckopt.report.nodes import member

        model = member(self.model_, tree)
        with open_source(match_columns(model, data), types=feature_types(model)) as source:
            return measure_drift(model, source)
