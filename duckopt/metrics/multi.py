"""How well a model predicts each of its targets, and all of them."""

from collections.abc import Sequence
from functools import partial

from duckopt.metrics.base import Figures, Metrics
from duckopt.metrics.classification import ClassMetrics
from duckopt.metrics.regression import ValueMetrics
from duckopt.model.heads import ClassHead
from duckopt.model.model import Model
from duckopt.sqlgen.dialects import Dialect
from duckopt.tasks.rows import Rows


def metrics_for(model: Model, rows: Rows, dialect: Dialect, head: int = 0) -> Metrics:
    """The figures for a head that predicts a class or a number."""
    kind = ClassMetrics if isinstance(model.heads[head], ClassHead) else ValueMetrics
    return kind(model, rows, dialect, head)


class MultiMetrics(Metrics):
    """A score is the mean of the targets' scores, by their task weights."""

    def __init__(
        self, model: Model, rows: Rows, dialect: Dialect, weights: Sequence[float]
    ) -> None:
        super().__init__(model, rows, dialect)
        self._parts = [metrics_for(model, rows, dialect, head) for head in range(len(weights))]
        self._weights = weights

    def _mean(self, criterion: str) -> float:
        pairs = zip(self._parts, self._weights, strict=True)
        found = sum(weight * part.scores()[criterion]() for part, weight in pairs if weight)
        return found / sum(self._weights)

    def scores(self) -> Figures:
        return {name: partial(self._mean, name) for name in self._parts[0].scores()}

    def report(self) -> dict[str, float]:
        reports = [part.report() for part in self._parts]
        if len(reports) == 1:
            return reports[0]
        figures = {next(iter(reports[0])): self._mean(next(iter(self.scores())))}
        for target, report in zip(self.model.summary.targets["y"], reports, strict=True):
            figures |= {f"{target}.{name}": value for name, value in report.items()}
        return figures
