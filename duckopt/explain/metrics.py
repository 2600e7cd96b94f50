"""How well a model predicts labelled rows, computed in the database."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import ibis
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from duckopt.errors import DuckoptError
from duckopt.literals import double
from duckopt.model.heads import ClassHead
from duckopt.model.model import LEAF_ID, Model
from duckopt.model.schema import find_column
from duckopt.pushdown.sources import open_source
from duckopt.scoring.compiler import label_literals, score_table
from duckopt.scoring.dialects import DUCKDB, Dialect
from duckopt.scoring.formulas import total
from duckopt.tasks.rows import Expression, Rows, number
from duckopt_udfs.layout import Floats

# Each is computed only when called.
Figures = dict[str, Callable[[], float]]

_OUTPUT = "__duckopt_output_"
# Keeps the log loss of a class that the model ruled out finite.
_LEAST_PROBABILITY = 1e-15
MAX_SCORED_VALUES = 50_000_000


class Metrics(ABC):
    """The figures for one head of a model. `unscored` is cheaper to query than `rows`."""

    # Adds the output columns, with a prefix, to rows in memory.
    score_arrays: Callable[[pa.Table, str], pa.Table] | None = None

    def __init__(self, model: Model, rows: Rows, dialect: Dialect, head: int = 0) -> None:
        self.model, self.unscored, self.dialect, self.head = model, rows, dialect, head

    @abstractmethod
    def scores(self) -> Figures:
        """By criterion, the default first, a figure where higher is better."""

    @abstractmethod
    def report(self) -> dict[str, float]:
        """The rows of `evaluate` after `n_rows`. NaN is a figure that these rows leave open."""

    @cached_property
    def rows(self) -> Rows:
        """The rows with the outputs as columns, so that a query writes each of them once."""
        given = self.unscored
        columns = {
            f"__duckopt_target_{role}_{index}": target.column
            for role, targets in given.targets.items()
            for index, target in enumerate(targets)
        }
        columns |= {} if given.weight is None else {"__duckopt_weight": given.weight}
        table, fetch = self._score(given.table.mutate(**columns), list(columns))
        moved = iter(table[name] for name in columns)
        targets = {
            role: tuple(target._replace(column=next(moved)) for target in targets)
            for role, targets in given.targets.items()
        }
        return replace(given, table=table, fetch=fetch, targets=targets, weight=next(moved, None))

    def _score(self, table: Expression, kept: list[str]) -> tuple[Expression, Any]:
        """The table with the outputs, and what runs queries on it."""
        model, rows = self.model, self.unscored
        used = [find_column(table.columns, model.features[i].name) for i in model.used_features()]
        is_small = rows.n_rows * (len(used) + len(model.columns())) <= MAX_SCORED_VALUES
        if not (self.score_arrays and is_small and self.dialect is DUCKDB and used and all(used)):
            return score_table(model, table, self.dialect, _OUTPUT), rows.fetch
        scored = self.score_arrays(rows.fetch(table.select(*used, *kept)), _OUTPUT)

        def fetch(*query: Any) -> pa.Table:
            with open_source(scored) as source:
                return source.fetch(*query)

        with open_source(scored) as source:
            return source.table, fetch

    @cached_property
    def outputs(self) -> list[Expression]:
        """The head's output columns in `rows`."""
        columns = [column for column in self.model.columns() if column.head == self.head]
        return [self.rows.table[_OUTPUT + column.name] for column in columns]

    @property
    def leaf(self) -> Expression:
        """The leaf of a single tree in `rows`."""
        return self.rows.table[_OUTPUT + LEAF_ID]


def skill(loss: float, baseline: float) -> float:
    """The share of a constant prediction's loss that a model saves."""
    return 1 - loss / baseline if baseline > 0 else float(loss <= 0)


class _Tally(NamedTuple):
    """Shares of the weight. The last row of `confusion[actual, predicted]` is unknown classes."""

    confusion: Floats
    brier: float
    log_loss: float


class ClassMetrics(Metrics):
    """With two classes the later one counts as positive. With more, figures average over them."""

    def scores(self) -> Figures:
        def shares() -> Floats:
            weights = self._tally.confusion.sum(axis=1)
            return np.asarray(weights[weights > 0])

        return {
            "misclassification": self._accuracy,
            "accuracy": self._accuracy,
            "gini": lambda: skill(self._tally.brier, float(1 - shares() @ shares())),
            "entropy": lambda: skill(self._tally.log_loss, float(-shares() @ np.log(shares()))),
            "auc": lambda: self._ranking["auc"],
        }

    def report(self) -> dict[str, float]:
        confusion, head = self._tally.confusion, self._head
        right, actual, predicted = confusion.diagonal(), confusion[:-1].sum(1), confusion.sum(0)
        is_binary = len(head.labels) == 2
        counted = np.array([False, True]) if is_binary else actual + predicted > 0

        def mean(part: Floats, whole: Floats, among: NDArray[np.bool] = counted) -> float:
            ratios = part[among] / np.maximum(whole[among], 1e-300)
            return float(ratios.mean()) if len(ratios) else math.nan

        figures = {
            "accuracy": self._accuracy(),
            "balanced_accuracy": mean(right, actual, actual > 0),
            "precision": mean(right, predicted),
            "recall": mean(right, actual),
            "f1": mean(2 * right, actual + predicted),
            "auc": self._ranking["auc"],
            **({"ks": self._ranking["ks"]} if is_binary else {}),
            "log_loss": self._tally.log_loss,
            "brier": self._tally.brier / (2 if is_binary else 1),
        }
        if head.costs:
            figures["mean_cost"] = float((confusion[:-1] * head.costs).sum() + confusion[-1].sum())
        return figures

    @property
    def _head(self) -> ClassHead:
        head = self.model.heads[self.head]
        assert isinstance(head, ClassHead)
        return head

    def _position(self, column: Expression) -> Expression:
        """A label's place among the classes, or their number if it is none of them."""
        trained = ibis.dtype(self._head.label_type)
        if trained.is_string():
            column = column if column.type().is_string() else column.cast("string")
        elif column.type().is_string() or trained.is_boolean() != column.type().is_boolean():
            column = column.cast(trained)
        branches = [(column == label, i) for i, label in enumerate(label_literals(self._head))]
        return ibis.cases(*branches, else_=len(branches)).cast("int32")

    def _labelled(self, **more: Expression) -> Expression:
        """Each row's class, weight and probabilities."""
        rows = self.rows
        return rows.table.select(
            actual=self._position(rows.targets["y"][self.head].column),
            weight=double(1) if rows.weight is None else rows.weight,
            **{f"share{index}": share for index, share in enumerate(self.outputs[1:])},
            **more,
        )

    @cached_property
    def _tally(self) -> _Tally:
        table, size = self._labelled(chosen=self._position(self.outputs[0])), len(self._head.labels)
        shares = [table[f"share{index}"] for index in range(size)]
        own = table.actual.cases(*enumerate(shares), else_=double(0))
        pairs = table.group_by("actual", "chosen").aggregate(
            total=table.weight.sum(),
            brier=(table.weight * (1 - 2 * own + total([one * one for one in shares]))).sum(),
            log=(table.weight * -ibis.greatest(own, double(_LEAST_PROBABILITY)).ln()).sum(),
        )
        found = self.rows.fetch(pairs).sort_by([("actual", "ascending"), ("chosen", "ascending")])
        confusion, weight = np.zeros((size + 1, size)), found["total"].to_numpy()
        confusion[found["actual"].to_numpy(), found["chosen"].to_numpy()] = weight / weight.sum()
        losses = (float(found[name].to_numpy().sum() / weight.sum()) for name in ("brier", "log"))
        return _Tally(confusion, *losses)

    def _accuracy(self) -> float:
        confusion = self._tally.confusion
        return float(confusion.trace() / confusion.sum())

    @cached_property
    def _ranking(self) -> dict[str, float]:
        """Of each class against the rest, averaged over the classes present."""
        table, size = self._labelled(), len(self._head.labels)
        ranked = [1] if size == 2 else list(range(size))
        names = [f"share{index}" for index in ranked]
        table = table.group_by("actual", *names).aggregate(weight=table.weight.sum())
        if len(ranked) > 1:
            table = table.mutate(label=ibis.literal(ranked).unnest())
            share = table.label.cases(*[(i, table[f"share{i}"]) for i in ranked])
            table = table.mutate(share=share)
        else:
            table = table.mutate(label=ibis.literal(ranked[0]).cast("int32"), share=table[names[0]])
        is_hit = (table.actual == table.label).cast("int32")
        ties = table.group_by("label", "share").aggregate(
            hits=(table.weight * is_hit).sum(), misses=(table.weight * (1 - is_hit)).sum()
        )
        upto = ibis.cumulative_window(group_by="label", order_by="share")
        whole = ibis.window(group_by="label")
        ties = ties.mutate(
            hits_upto=ties.hits.sum().over(upto),
            misses_upto=ties.misses.sum().over(upto),
            all_hits=ties.hits.sum().over(whole),
            all_misses=ties.misses.sum().over(whole),
        )
        pairs = (ties.all_hits * ties.all_misses).nullif(0)
        gap = ties.misses_upto * ties.all_hits - ties.hits_upto * ties.all_misses
        by_class = ties.group_by("label").aggregate(
            auc=(ties.hits * (ties.misses_upto - ties.misses / 2) / pairs).sum(),
            ks=(gap.abs() / pairs).max(),
        )
        found = self.rows.fetch(by_class).drop_null().sort_by("label")
        return {
            name: float(found[name].to_numpy().mean()) if len(found) else math.nan
            for name in ("auc", "ks")
        }


class ValueMetrics(Metrics):
    """A criterion's score is the share of the best constant's loss that the model saves."""

    def scores(self) -> Figures:
        return {
            "mse": self._r2,
            "r2": self._r2,
            "tweedie": lambda: skill(*self._deviances()),
            "hinge": lambda: skill(*self._hinge_losses()),
        }

    def report(self) -> dict[str, float]:
        figures = {
            "r2": self._r2(),
            "rmse": math.sqrt(self._errors["squared"]),
            "mae": self._errors["absolute"],
            "mean_error": self._errors["signed"],
        }
        criteria = [self.model.parameters.get(name) for name in ("criterion", "loss")]
        if "tweedie" in criteria:
            figures["tweedie_deviance"] = self._deviances()[0]
        if "hinge" in criteria:
            figures["hinge_loss"] = self._hinge_losses()[0]
        return figures

    @property
    def _actual(self) -> Expression:
        return number(self.rows.targets["y"][self.head])

    @cached_property
    def _range(self) -> tuple[float, float]:
        """The target's least value and its mean."""
        scale = self.unscored.scale(self.unscored.targets["y"][self.head])
        return scale.low, scale.mean

    def _means(self, **values: Expression) -> dict[str, float]:
        sums = {name: self.rows.total(value) for name, value in values.items()}
        found = self.rows.aggregate(weight=self.rows.total(), **sums)
        return {name: float(found[name] / found["weight"]) for name in values}

    @cached_property
    def _errors(self) -> dict[str, float]:
        mean = double(self._range[1])
        error, offset = self.outputs[0] - self._actual, self._actual - mean
        return self._means(
            squared=error * error, absolute=error.abs(), signed=error, spread=offset * offset
        )

    def _r2(self) -> float:
        return skill(self._errors["squared"], self._errors["spread"])

    def _deviances(self) -> tuple[float, float]:
        """The mean Tweedie deviance of the model, and that of the mean."""
        power = self.model.parameters.get("tweedie_variance_power") or 1.5
        low, mean = self._range
        if low < 0 or (low == 0 and power >= 2):
            name = self.unscored.targets["y"][self.head].name
            raise DuckoptError(f"Column {name!r} holds {low}, which has no Tweedie deviance.")
        found = self._means(
            model=_deviance(self._actual, self.outputs[0], power),
            constant=_deviance(self._actual, double(mean), power),
        )
        return found["model"], found["constant"]

    def _hinge_losses(self) -> tuple[float, float]:
        """The mean hinge loss of the model, and that of the best constant."""
        epsilon = double(self.model.parameters.get("hinge_epsilon") or 0)
        best = double(self._hinge_constant(epsilon))
        found = self._means(
            **{
                name: ibis.greatest((self._actual - value).abs() - epsilon, double(0))
                for name, value in (("model", self.outputs[0]), ("constant", best))
            }
        )
        return found["model"], found["constant"]

    def _hinge_constant(self, epsilon: Expression) -> float:
        """The weighted median of the targets moved up and down by epsilon."""
        rows = self.unscored
        actual = number(rows.targets["y"][self.head])
        weight = double(1) if rows.weight is None else rows.weight
        ends = ibis.union(
            *(
                rows.table.select(at=at, weight=weight)
                for at in (actual - epsilon, actual + epsilon)
            )
        )
        ends = ends.group_by("at").aggregate(weight=ends.weight.sum())
        ends = ends.mutate(upto=ends.weight.cumsum(order_by="at"), whole=ends.weight.sum())
        median = ends.aggregate(at=ends.at.min(where=2 * ends.upto >= ends.whole))
        return float(rows.fetch(median)["at"][0].as_py())


def _deviance(actual: Expression, predicted: Expression, power: float) -> Expression:
    mean = ibis.greatest(predicted, double(1e-15))
    logs = ibis.greatest(actual, double(1e-300)).ln() - mean.ln()
    if power == 1:
        return 2 * (actual * logs - actual + mean)
    if power == 2:
        return 2 * (actual / mean - 1 - logs)
    one, two = double(1 - power), double(2 - power)
    return 2 * (actual**two / (one * two) - actual * mean**one / one + mean**two / two)


def metrics_for(model: Model, rows: Rows, dialect: Dialect, head: int = 0) -> Metrics:
    """The figures for a head that predicts a class or a number."""
    kind = ClassMetrics if isinstance(model.heads[head], ClassHead) else ValueMetrics
    return kind(model, rows, dialect, head)
