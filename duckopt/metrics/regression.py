"""How well a model predicts a number."""

import math
from functools import cached_property

import ibis

from duckopt.errors import DuckoptError
from duckopt.metrics.base import Metrics, Scorers, skill
from duckopt.sqlgen.literals import double
from duckopt.tasks.rows import Expression, number
from duckopt.tasks.statistics import tweedie_deviance

# Keeps the deviance of a prediction of 0 finite.
_LEAST_MEAN = 1e-15


class ValueMetrics(Metrics):
    """A criterion's score is the share of the best constant's loss that the model saves."""

    def scores(self) -> Scorers:
        return {
            "mse": self._r2,
            "r2": self._r2,
            "poisson": lambda: skill(*self._deviances(1)),
            "tweedie": lambda: skill(*self._deviances()),
            "hinge": lambda: skill(*self._hinge_losses()),
        }

    def report(self) -> dict[str, float]:
        metrics = {
            "r2": self._r2(),
            "rmse": math.sqrt(self._errors["squared"]),
            "mae": self._errors["absolute"],
            "mean_error": self._errors["signed"],
        }
        criteria = [self.model.parameters.get(name) for name in ("criterion", "loss")]
        if "poisson" in criteria and self._range[0] >= 0:
            metrics["poisson_deviance"] = self._deviances(1)[0]
        if "tweedie" in criteria:
            metrics["tweedie_deviance"] = self._deviances()[0]
        if "hinge" in criteria:
            metrics["hinge_loss"] = self._hinge_losses()[0]
        return metrics

    @property
    def _actual(self) -> Expression:
        return number(self.rows.targets["y"][self.index])

    @cached_property
    def _range(self) -> tuple[float, float]:
        """The target's least value and its mean."""
        scale = self.unscored.scale(self.unscored.targets["y"][self.index])
        return scale.low, scale.mean

    def _means(self, **values: Expression) -> dict[str, float]:
        sums = {name: self.rows.total(value) for name, value in values.items()}
        totals = self.rows.aggregate(weight=self.rows.total(), **sums)
        return {name: float(totals[name] / totals["weight"]) for name in values}

    @cached_property
    def _errors(self) -> dict[str, float]:
        mean = double(self._range[1])
        error, offset = self.outputs[0] - self._actual, self._actual - mean
        return self._means(
            squared=error * error, absolute=error.abs(), signed=error, spread=offset * offset
        )

    def _r2(self) -> float:
        return skill(self._errors["squared"], self._errors["spread"])

    def _deviances(self, power: float | None = None) -> tuple[float, float]:
        """The mean Tweedie deviance of the model, and that of the mean."""
        power = power or self.model.parameters.get("tweedie_variance_power") or 1.5
        low, mean = self._range
        if low < 0 or (low == 0 and power >= 2):
            name = self.unscored.targets["y"][self.index].name
            raise DuckoptError(f"Column {name!r} holds {low}, which has no Tweedie deviance.")
        means = self._means(
            model=tweedie_deviance(
                self._actual, ibis.greatest(self.outputs[0], double(_LEAST_MEAN)), power
            ),
            constant=tweedie_deviance(self._actual, double(max(mean, _LEAST_MEAN)), power),
        )
        return means["model"], means["constant"]

    def _hinge_losses(self) -> tuple[float, float]:
        """The mean hinge loss of the model, and that of the best constant."""
        epsilon = double(self.model.parameters.get("hinge_epsilon") or 0)
        best = double(self._hinge_constant(epsilon))
        means = self._means(
            **{
                name: ibis.greatest((self._actual - value).abs() - epsilon, double(0))
                for name, value in (("model", self.outputs[0]), ("constant", best))
            }
        )
        return means["model"], means["constant"]

    def _hinge_constant(self, epsilon: Expression) -> float:
        """The weighted median of the targets moved up and down by epsilon, in the database."""
        rows = self.unscored
        actual = number(rows.targets["y"][self.index])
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
