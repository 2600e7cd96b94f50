"""How well a model predicts a number."""

import math
from collections.abc import Callable
from functools import cached_property, partial

import ibis

from duckopt.errors import DuckoptError
from duckopt.metrics.base import Metrics, Outcome, Scorers, skill
from duckopt.pushdown.segments import Segment, split_result
from duckopt.sqlgen.literals import double
from duckopt.tasks.rows import Expression, number
from duckopt.tasks.statistics import tweedie_deviance

# Keeps the deviance of a prediction of 0 finite.
_LEAST_MEAN = 1e-15


class ValueMetrics(Metrics):
    """A criterion's score is the share of the best constant's loss that the model saves."""

    def scores(self) -> Scorers:
        return {
            "mse": lambda: _r2(self._errors[()]),
            "r2": lambda: _r2(self._errors[()]),
            "poisson": lambda: self._skill(partial(self._deviance, power=1), self._range[1]),
            "tweedie": lambda: self._skill(self._deviance, self._range[1]),
            "hinge": lambda: self._skill(self._hinge_loss, self._hinge_constant()),
        }

    def report(self) -> dict[str, float]:
        return self.segment_report(())

    def segment_report(self, segment: Segment) -> dict[str, float]:
        means = self._errors[segment]
        metrics = {
            "r2": _r2(means),
            "rmse": math.sqrt(means["squared"]),
            "mae": means["absolute"],
            "mean_error": means["signed"],
        }
        metrics |= {name: means[name] for name in self._own_losses}
        if segment:
            actual = self._range[1] + means["offset"]
            metrics |= {"mean_predicted": actual + means["signed"], "mean_actual": actual}
        return metrics

    def actual_and_expected(self, label: object = None) -> Outcome:
        if label is not None:
            raise DuckoptError(f"label needs a classifier, and this is a {self.model.learner}.")
        return Outcome(f"mean {self.head.target}", self._actual, self.outputs[0], is_share=False)

    @property
    def _actual(self) -> Expression:
        return number(self.rows.targets["y"][self.index])

    @cached_property
    def _range(self) -> tuple[float, float]:
        """The target's least value and its mean."""
        scale = self.unscored.scale(self.unscored.targets["y"][self.index])
        return scale.low, scale.mean

    def _means(self, **values: Expression) -> dict[Segment, dict[str, float]]:
        rows, keys = self.rows, self.keys
        sums = {name: rows.total(value) for name, value in values.items()}
        by = [key.name(name) for name, key in keys.items()]
        result = rows.fetch(rows.table.aggregate(by=by, weight=rows.total(), **sums))
        return {
            segment: {name: own[name][0].as_py() / own["weight"][0].as_py() for name in values}
            for segment, own in split_result(result, list(keys)).items()
        }

    @cached_property
    def _own_losses(self) -> dict[str, Expression]:
        """Each row's loss by the criterion of the fit, unless that is a usual metric."""
        criteria, losses = [self.model.parameters.get(name) for name in ("criterion", "loss")], {}
        if "poisson" in criteria and self._has_deviance(1):
            losses["poisson_deviance"] = self._deviance(self.outputs[0], 1)
        if "tweedie" in criteria and self._has_deviance(self._power):
            losses["tweedie_deviance"] = self._deviance(self.outputs[0])
        if "hinge" in criteria:
            losses["hinge_loss"] = self._hinge_loss(self.outputs[0])
        return losses

    @cached_property
    def _errors(self) -> dict[Segment, dict[str, float]]:
        error, offset = self.outputs[0] - self._actual, self._actual - double(self._range[1])
        errors = {"squared": error * error, "absolute": error.abs(), "signed": error}
        return self._means(**errors, offset=offset, spread=offset * offset, **self._own_losses)

    def _skill(self, loss: Callable[[Expression], Expression], constant: float) -> float:
        means = self._means(model=loss(self.outputs[0]), constant=loss(double(constant)))[()]
        return skill(means["model"], means["constant"])

    @property
    def _power(self) -> float:
        return self.model.parameters.get("tweedie_variance_power") or 1.5

    def _has_deviance(self, power: float) -> bool:
        return self._range[0] > 0 or (self._range[0] == 0 and power < 2)

    def _deviance(self, predicted: Expression, power: float | None = None) -> Expression:
        """Each row's Tweedie deviance."""
        power = power or self._power
        if not self._has_deviance(power):
            name, low = self.unscored.targets["y"][self.index].name, self._range[0]
            raise DuckoptError(f"Column {name!r} holds {low}, which has no Tweedie deviance.")
        return tweedie_deviance(self._actual, ibis.greatest(predicted, double(_LEAST_MEAN)), power)

    @property
    def _epsilon(self) -> Expression:
        return double(self.model.parameters.get("hinge_epsilon") or 0)

    def _hinge_loss(self, predicted: Expression) -> Expression:
        return ibis.greatest((self._actual - predicted).abs() - self._epsilon, double(0))

    def _hinge_constant(self) -> float:
        """The weighted median of the targets moved up and down by epsilon, in the database."""
        rows, epsilon = self.unscored, self._epsilon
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


def _r2(means: dict[str, float]) -> float:
    """Offsets are from the mean of all rows, so a segment's variance is a difference."""
    variance = means["spread"] - means["offset"] ** 2
    return skill(means["squared"], variance if variance > 1e-12 * means["spread"] else 0)
