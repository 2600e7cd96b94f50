"""How well a model predicts classes."""

import math
import warnings
from functools import cached_property
from typing import NamedTuple

import ibis
import numpy as np
from numpy.typing import NDArray

from duckopt.metrics.base import Metrics, Scorers, skill
from duckopt.model.heads import ClassHead
from duckopt.predict.formulas import total
from duckopt.predict.sql.compiler import label_index
from duckopt.sqlgen.literals import double
from duckopt.tasks.rows import Expression
from duckopt_udfs.common.layout import Floats

# Keeps the log loss of a class that the model ruled out finite.
_LEAST_PROBABILITY = 1e-15


class _Totals(NamedTuple):
    """Shares of the weight. The last row of `confusion[actual, predicted]` is unknown classes."""

    confusion: Floats
    brier: float
    log_loss: float


class ClassMetrics(Metrics):
    """With two classes the later one counts as positive. With more, metrics average over them."""

    head: ClassHead

    def scores(self) -> Scorers:
        def shares() -> Floats:
            weights = self._totals.confusion.sum(axis=1)
            return np.asarray(weights[weights > 0])

        return {
            "misclassification": self._accuracy,
            "accuracy": self._accuracy,
            "gini": lambda: skill(self._totals.brier, float(1 - shares() @ shares())),
            "entropy": lambda: skill(self._totals.log_loss, float(-shares() @ np.log(shares()))),
            "auc": lambda: self._auc_and_ks["auc"],
        }

    def report(self) -> dict[str, float]:
        confusion, head = self._totals.confusion, self.head
        right, actual, predicted = confusion.diagonal(), confusion[:-1].sum(1), confusion.sum(0)
        is_binary = len(head.labels) == 2
        counted = np.array([False, True]) if is_binary else actual + predicted > 0

        def mean(part: Floats, whole: Floats, among: NDArray[np.bool] = counted) -> float:
            ratios = part[among] / np.maximum(whole[among], 1e-300)
            return float(ratios.mean()) if len(ratios) else math.nan

        metrics = {
            "accuracy": self._accuracy(),
            "balanced_accuracy": mean(right, actual, actual > 0),
            "precision": mean(right, predicted),
            "recall": mean(right, actual),
            "f1": mean(2 * right, actual + predicted),
            "auc": self._auc_and_ks["auc"],
            **({"ks": self._auc_and_ks["ks"]} if is_binary else {}),
            "log_loss": self._totals.log_loss,
            "brier": self._totals.brier / (2 if is_binary else 1),
        }
        # Where each row has its own probability, a threshold takes the place of the user's costs.
        if head.costs and (self.model.is_lookup or not head.threshold):
            metrics["mean_cost"] = float((confusion[:-1] * head.costs).sum() + confusion[-1].sum())
        return metrics

    def observed(self) -> list[Expression]:
        """Per class, 1 for its rows and else 0."""
        actual = label_index(self.head, self.unscored.targets["y"][self.index].column, self.dialect)
        return [
            (actual == own).ifelse(double(1), double(0)) for own in range(len(self.head.labels))
        ]

    def _labelled(self, **more: Expression) -> Expression:
        """Each row's class, weight and probabilities."""
        rows = self.rows
        return rows.table.select(
            actual=self.label_index(rows.targets["y"][self.index].column),
            weight=double(1) if rows.weight is None else rows.weight,
            **{f"share{index}": share for index, share in enumerate(self.outputs[1:])},
            **more,
        )

    @cached_property
    def _totals(self) -> _Totals:
        table = self._labelled(chosen=self.label_index(self.outputs[0]))
        size = len(self.head.labels)
        shares = [table[f"share{index}"] for index in range(size)]
        own = table.actual.cases(*enumerate(shares), else_=double(0))
        pairs = table.group_by("actual", "chosen").aggregate(
            total=table.weight.sum(),
            brier=(table.weight * (1 - 2 * own + total([one * one for one in shares]))).sum(),
            log=(table.weight * -ibis.greatest(own, double(_LEAST_PROBABILITY)).ln()).sum(),
        )
        sums = self.rows.fetch(pairs).sort_by([("actual", "ascending"), ("chosen", "ascending")])
        confusion, weight = np.zeros((size + 1, size)), sums["total"].to_numpy()
        confusion[sums["actual"].to_numpy(), sums["chosen"].to_numpy()] = weight / weight.sum()
        if not confusion[:-1].any():
            message = f"No row has one of the model's classes, such as {self.head.labels[0]!r}."
            warnings.warn(message, stacklevel=2)
        losses = (float(sums[name].to_numpy().sum() / weight.sum()) for name in ("brier", "log"))
        return _Totals(confusion, *losses)

    def _accuracy(self) -> float:
        confusion = self._totals.confusion
        return float(confusion.trace() / confusion.sum())

    @cached_property
    def _auc_and_ks(self) -> dict[str, float]:
        """Of each class against the rest, averaged over the classes present."""
        table, size = self._labelled(), len(self.head.labels)
        ranked = [1] if size == 2 else list(range(size))
        names = [f"share{index}" for index in ranked]
        table = table.group_by("actual", *names).aggregate(weight=table.weight.sum())
        if len(ranked) > 1:
            table = table.mutate(label=ibis.literal(ranked).unnest())
            share = table.label.cases(*[(i, table[f"share{i}"]) for i in ranked])
            table = table.mutate(share=share)
        else:
            table = table.mutate(label=ibis.literal(ranked[0]).cast("int32"), share=table[names[0]])
        is_positive = (table.actual == table.label).cast("int32")
        ties = table.group_by("label", "share").aggregate(
            positives=(table.weight * is_positive).sum(),
            negatives=(table.weight * (1 - is_positive)).sum(),
        )
        upto = ibis.cumulative_window(group_by="label", order_by="share")
        whole = ibis.window(group_by="label")
        ties = ties.mutate(
            positives_upto=ties.positives.sum().over(upto),
            negatives_upto=ties.negatives.sum().over(upto),
            all_positives=ties.positives.sum().over(whole),
            all_negatives=ties.negatives.sum().over(whole),
        )
        pairs = (ties.all_positives * ties.all_negatives).nullif(0)
        gap = ties.negatives_upto * ties.all_positives - ties.positives_upto * ties.all_negatives
        by_class = ties.group_by("label").aggregate(
            auc=(ties.positives * (ties.negatives_upto - ties.negatives / 2) / pairs).sum(),
            ks=(gap.abs() / pairs).max(),
        )
        result = self.rows.fetch(by_class).drop_null().sort_by("label")
        return {
            name: float(result[name].to_numpy().mean()) if len(result) else math.nan
            for name in ("auc", "ks")
        }
