"""What a prescription or a policy is worth on some rows."""

import math
from functools import cached_property
from statistics import NormalDist

import numpy as np

from duckopt.errors import DuckoptError
from duckopt.metrics.base import Figures, Metrics, skill
from duckopt.model.heads import TreatmentHead, label_text
from duckopt.predict.sql.compiler import label_place
from duckopt.sqlgen.literals import double
from duckopt.tasks.estimates import estimate
from duckopt.tasks.policy import rewards_of
from duckopt.tasks.rows import Expression, Rows, number

_Z_95 = NormalDist().inv_cdf(0.975)


def refuse_unseen(head: TreatmentHead, rows: Rows) -> None:
    """Raise if a row was given a treatment that the head does not know."""
    [target] = rows.targets["treatments"]
    strays = rows.table.select(treatment=target.column)
    strays = strays.filter(label_place(head, strays.treatment) == len(head.labels))
    for stray in rows.fetch(strays.limit(1))["treatment"].to_pylist():
        known = ", ".join(map(label_text, head.labels[:30]))
        raise DuckoptError(
            f"Column {target.name!r} has the treatment {stray!r}, which was never seen in "
            f"training. The model knows: {known}."
        )


class _TreatmentMetrics(Metrics):
    @property
    def _head(self) -> TreatmentHead:
        head = self.model.heads[0]
        assert isinstance(head, TreatmentHead)
        return head

    @property
    def _chosen(self) -> Expression:
        return label_place(self._head, self.outputs[0])

    def _by_treatment(self, prefix: str, values: object) -> dict[str, float]:
        pairs = zip(self._head.labels, np.asarray(values).tolist(), strict=True)
        return {f"{prefix}_{label_text(label)}": value for label, value in pairs}


class PolicyMetrics(_TreatmentMetrics):
    """`gain` compares with one treatment for all: the one that the training rows would choose."""

    def scores(self) -> Figures:
        return {"reward": lambda: self.report()["value"]}

    def report(self) -> dict[str, float]:
        rewards, root = rewards_of(self.rows), self.model.trees[0].nodes[0]
        taken, size = self._chosen.cases(*enumerate(rewards)), len(rewards)
        gain = (taken - rewards[root.choices[0]]) * double(1 if self._head.maximize else -1)
        shares = [(self._chosen == index).cast("int32") for index in range(size)]
        centres = [root.scores[root.choices[0]], 0.0, *root.scores, *[0.0] * size]
        _, means, errors = estimate(self.rows, [taken, gain, *rewards, *shares], centres)[0]
        figures: dict[str, float] = {}
        for name, mean, error in zip(("value", "gain"), means, errors, strict=False):
            figures |= {
                name: float(mean),
                f"{name}_standard_error": float(error),
                f"{name}_lower_95": float(mean - _Z_95 * error),
                f"{name}_upper_95": float(mean + _Z_95 * error),
            }
        figures |= self._by_treatment("value_if_all", means[2 : 2 + size])
        return figures | self._by_treatment("share", means[2 + size :])


class PrescriptionMetrics(_TreatmentMetrics):
    """The outcome under the prescription is the predicted one, corrected leaf by leaf.

    The correction is the mean error on the leaf's rows that were given what it prescribes.
    """

    def scores(self) -> Figures:
        def figure(name: str) -> float:
            return self.report()[name]

        return {"mean_outcome": lambda: figure("mean_outcome"), "r2": lambda: figure("r2")}

    @cached_property
    def _groups(self) -> dict[str, np.ndarray]:
        """Sums by leaf and prescription. Outcomes are less their mean."""
        refuse_unseen(self._head, self.unscored)
        rows, centre = self.rows, double(self._mean)
        given = label_place(self._head, rows.targets["treatments"][0].column)
        outcome, predictions = number(rows.targets["outcomes"][0]), self.outputs[1:]
        error = outcome - given.cases(*enumerate(predictions))
        matches = (given == self._chosen).cast("int32")
        groups = rows.table.aggregate(
            by=[self.leaf.name("leaf"), self._chosen.name("chosen")],
            weight=rows.total(),
            predicted=rows.total(self._chosen.cases(*enumerate(predictions)) - centre),
            matched=rows.total(matches),
            error=rows.total(matches * error),
            squared=rows.total(error * error),
            spread=rows.total((outcome - centre) * (outcome - centre)),
        )
        found = rows.fetch(groups).sort_by([("leaf", "ascending"), ("chosen", "ascending")])
        return {name: found[name].to_numpy().astype(np.float64) for name in found.column_names}

    @cached_property
    def _mean(self) -> float:
        return self.unscored.scale(self.unscored.targets["outcomes"][0]).mean

    def report(self) -> dict[str, float]:
        groups = self._groups
        shares = groups["weight"] / (weight := groups["weight"].sum())
        correction = shares @ (groups["error"] / np.maximum(groups["matched"], 1e-300))
        by_treatment = np.bincount(groups["chosen"].astype(int), shares, len(self._head.labels))
        return {
            "mean_outcome": float(self._mean + groups["predicted"].sum() / weight + correction),
            "observed_outcome": self._mean,
            "agreement": float(groups["matched"].sum() / weight),
            "r2": skill(float(groups["squared"].sum()), float(groups["spread"].sum())),
            "rmse": math.sqrt(groups["squared"].sum() / weight),
            **self._by_treatment("share", by_treatment),
        }
