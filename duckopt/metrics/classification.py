"""How well a model predicts classes."""

import math
import warnings
from functools import cached_property
from typing import NamedTuple

import ibis
import numpy as np
from numpy.typing import NDArray

from duckopt.metrics.base import Figures, Metrics, skill
from duckopt.model.heads import ClassHead
from duckopt.predict.formulas import total
from duckopt.predict.sql.compiler import label_place
from duckopt.sqlgen.literals import double
from duckopt.tasks.rows import Expression
from duckopt_udfs.common.layout import Floats

# Keeps the log loss of a class that the model ruled out finite.
_LEAST_PROBABILITY = 1e-15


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

    def _labelled(self, **more: Expression) -> Expression:
        """Each row's class, weight and probabilities."""
        rows = self.rows
        return rows.table.select(
            actual=label_place(self._head, rows.targets["y"][self.head].column),
            weight=double(1) if rows.weight is None else rows.weight,
            **{f"share{index}": share for index, share in enumerate(self.outputs[1:])},
            **more,
        )

    @cached_property
    def _tally(self) -> _Tally:
        table = self._labelled(chosen=label_place(self._head, self.outputs[0]))
        size = len(self._head.labels)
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
        if not confusion[:-1].any():
            message = f"No row has one of the model's classes, such as {self._head.labels[0]!r}."
            warnings.warn(message, stacklevel=2)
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
