"""How well a model predicts a number."""

import math
from functools import cached_property

import ibis

from duckopt.errors import DuckoptError
from duckopt.metrics.base import Figures, Metrics, skill
from duckopt.sqlgen.literals import double
from duckopt.tasks.rows import Expression, number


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
