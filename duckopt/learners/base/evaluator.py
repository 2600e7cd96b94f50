"""Measuring a fitted learner on labelled rows."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, ClassVar

from duckopt.errors import DuckoptError, unknown
from duckopt.learners.base.estimator import learner
from duckopt.learners.base.predictor import Predictor

if TYPE_CHECKING:
    from duckopt.metrics.base import Metrics
    from duckopt.sqlgen.dialects import Dialect
    from duckopt.tasks.rows import Rows


@learner
class Evaluator(Predictor):
    """Targets default to the columns that the learner was fitted on."""

    # What `fit` takes after the data, and whether each stands for several columns.
    roles: ClassVar[Mapping[str, bool]] = {"y": False}

    def score(
        self,
        data: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        criterion: str | None = None,
    ) -> float:
        """One number, where higher is better: by default the accuracy, or R squared."""
        return self._score(data, {"y": y}, sample_weight, criterion)

    def evaluate(self, data: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """An Arrow table of `metric` and `value`. A figure that the rows leave open is NULL."""
        return self._evaluate(data, {"y": y}, sample_weight)

    def _metrics(self, rows: "Rows", dialect: "Dialect") -> "Metrics":
        """The figures that suit this learner's task."""
        from duckopt.metrics.multi import metrics_for

        return metrics_for(self.model_, rows, dialect)

    def _evaluate(self, data: Any, targets: Mapping[str, Any], sample_weight: Any) -> Any:
        import pyarrow as pa

        with self._measuring(data, targets, sample_weight) as metrics:
            figures = {"n_rows": metrics.unscored.n_rows, **metrics.report()}
        values = pa.array(map(float, figures.values()), pa.float64(), from_pandas=True)
        return pa.table({"metric": list(figures), "value": values})

    def _score(
        self, data: Any, targets: Mapping[str, Any], sample_weight: Any, criterion: str | None
    ) -> float:
        with self._measuring(data, targets, sample_weight) as metrics:
            return self._pick_score(metrics, criterion)

    @staticmethod
    def _pick_score(metrics: "Metrics", criterion: str | None) -> float:
        scores = metrics.scores()
        if criterion is not None and criterion not in scores:
            raise unknown("criterion", criterion, scores)
        return scores[criterion or next(iter(scores))]()

    @contextmanager
    def _measuring(
        self, data: Any, targets: Mapping[str, Any], sample_weight: Any
    ) -> Iterator["Metrics"]:
        from duckopt.io.inputs import open_inputs
        from duckopt.predict.outputs import feature_types, match_columns
        from duckopt.pushdown.training_data import WEIGHT_ROLE, usable_rows

        model = self.model_
        stored = {role: list(names) for role, names in model.summary.targets.items()}
        given = {
            role: (stored[role] if is_several else stored[role][0])
            if targets.get(role) is None
            else targets[role]
            for role, is_several in self.roles.items()
        }
        roles = self._arguments(given) | {WEIGHT_ROLE: sample_weight}
        with open_inputs(match_columns(model, data), roles, feature_types(model)) as inputs:
            yield self._metrics(usable_rows(inputs), inputs.source.dialect)

    def _arguments(self, targets: Mapping[str, Any]) -> dict[str, Any]:
        """The targets by role, as `open_inputs` takes them."""
        from duckopt.io.inputs import MultiColumn

        for role, value in targets.items():
            if value is None:
                name = type(self).__name__
                raise DuckoptError(
                    f"{name} requires {role} to be passed, but the target {role} is None."
                )
        return {role: MultiColumn(v) if self.roles[role] else v for role, v in targets.items()}
