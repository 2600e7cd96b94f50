"""How well a model predicts labelled rows, computed in the database."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property

import ibis

from duckopt.literals import double
from duckopt.model.heads import ClassHead
from duckopt.model.model import Model
from duckopt.scoring.compiler import TableScorer, label_literals
from duckopt.scoring.dialects import Dialect
from duckopt.scoring.formulas import total
from duckopt.tasks.rows import Rows, number

# Each is computed only when called.
Figures = dict[str, Callable[[], float]]


class Metrics(ABC):
    """The figures for one head of a model."""

    def __init__(self, model: Model, rows: Rows, dialect: Dialect, head: int = 0) -> None:
        self.model, self.rows, self.head = model, rows, head
        columns = [column for column in model.columns() if column.head == head]
        self.outputs = TableScorer(model, rows.table, dialect).outputs(columns)

    @abstractmethod
    def scores(self) -> Figures:
        """By criterion, the default first, a figure where higher is better."""


def skill(loss: float, baseline: float) -> float:
    """The share of a constant prediction's loss that a model saves."""
    return 1 - loss / baseline if baseline > 0 else float(loss <= 0)


class _ClassMetrics(Metrics):
    @cached_property
    def _is_class(self) -> list[ibis.Column]:
        head, target = self.model.heads[self.head], self.rows.targets["y"][self.head]
        assert isinstance(head, ClassHead)
        column, trained = target.column, ibis.dtype(head.label_type)
        if trained.is_string():
            column = column.cast("string")
        elif column.type().is_string() or trained.is_boolean() != column.type().is_boolean():
            column = column.cast(trained)
        return [(column == label).fill_null(False) for label in label_literals(head)]

    @cached_property
    def _sums(self) -> dict[str, float]:
        head, rows = self.model.heads[self.head], self.rows
        assert isinstance(head, ClassHead)
        predicted, *shares = self.outputs
        labels = label_literals(head)
        pairs = list(zip(self._is_class, shares, labels, strict=True))
        own = ibis.cases(*[(is_class, share) for is_class, share, _ in pairs], else_=double(0))
        is_right = ibis.cases(*[(hit, predicted == label) for hit, _, label in pairs], else_=False)
        sums = rows.aggregate(
            weight=rows.total(),
            right=rows.total(is_right.cast("int32")),
            brier=rows.total(1 - 2 * own + total([share * share for share in shares])),
            log=rows.total(-ibis.greatest(own, double(1e-15)).ln()),
            **{f"class{i}": rows.total(hit.cast("int32")) for i, hit in enumerate(self._is_class)},
        )
        return {name: float(value) / float(sums["weight"]) for name, value in sums.items()}

    def _auc(self) -> float:
        """Of each class against the rest, averaged over the classes present."""
        rows, areas = self.rows, []
        pairs = list(zip(self._is_class, self.outputs[1:], strict=True))
        for is_class, share in pairs[-1:] if len(pairs) == 2 else pairs:
            hit = is_class.cast("int32")
            keyed = rows.table.select(
                share=share, hit=hit, weight=1 if rows.weight is None else rows.weight
            )
            ties = keyed.group_by("share").aggregate(
                hits=(keyed.weight * keyed.hit).sum().cast("float64"),
                misses=(keyed.weight * (1 - keyed.hit)).sum().cast("float64"),
            )
            ties = ties.mutate(below=ties.misses.cumsum(order_by="share"))
            area = (ties.hits * (ties.below - ties.misses / 2)).sum()
            pairs_sum = ties.hits.sum() * ties.misses.sum()
            [found] = rows.fetch(ties.aggregate(area=area, pairs=pairs_sum)).to_pylist()
            if found["pairs"]:
                areas.append(found["area"] / found["pairs"])
        return sum(areas) / len(areas) if areas else math.nan

    def scores(self) -> Figures:
        def shares() -> list[float]:
            return [
                value for name, value in self._sums.items() if name.startswith("class") and value
            ]

        return {
            "misclassification": lambda: self._sums["right"],
            "accuracy": lambda: self._sums["right"],
            "gini": lambda: skill(self._sums["brier"], 1 - sum(one**2 for one in shares())),
            "entropy": lambda: skill(
                self._sums["log"], -sum(one * math.log(one) for one in shares())
            ),
            "auc": self._auc,
        }


class _ValueMetrics(Metrics):
    def _r2(self) -> float:
        rows, target = self.rows, self.rows.targets["y"][self.head]
        actual, mean = number(target), double(rows.scale(target).mean)
        sums = rows.aggregate(
            error=rows.total((actual - self.outputs[0]) ** 2),
            spread=rows.total((actual - mean) ** 2),
        )
        return skill(sums["error"], sums["spread"])

    def scores(self) -> Figures:
        return {"mse": self._r2, "r2": self._r2}


def metrics_for(model: Model, rows: Rows, dialect: Dialect) -> Metrics:
    """The figures that suit a model."""
    kind = _ClassMetrics if isinstance(model.heads[0], ClassHead) else _ValueMetrics
    return kind(model, rows, dialect)
