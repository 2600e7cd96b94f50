"""What prescription and policy trees share."""

from collections.abc import Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from duckopt.learners.base.estimator import learner
from duckopt.learners.base.optimal import OptimalTreeLearner
from duckopt.model.heads import TreatmentHead

if TYPE_CHECKING:
    from duckopt.predict.arrays.rows import Array


def treatments_and_outcomes(y: Any) -> tuple[Any, Any] | None:
    """The two columns of scikit-learn's one `y`, if it is a structured array, frame or matrix."""
    fields: Sequence[str] = getattr(getattr(y, "dtype", None), "names", None) or ()
    if len(fields) == 2:
        return y[fields[0]], y[fields[1]]
    if getattr(y, "shape", ())[1:] != (2,):
        return None
    if hasattr(y, "iloc"):
        return y.iloc[:, 0], y.iloc[:, 1]
    if hasattr(y, "column_names"):
        return y.column(0).to_numpy(), y.column(1).to_numpy()
    return y[:, 0], y[:, 1]


@learner
class TreatmentLearner(OptimalTreeLearner):
    """A tree whose `predict` gives a treatment."""

    head_type = TreatmentHead
    # With scikit-learn's metadata routing on, these need no request.
    _requests = MappingProxyType[tuple[str, str], bool | str | None](
        {
            (method, name): True
            for method in ("fit", "score")
            for name in ("treatments", "outcomes", "propensity", "times")
        }
    )

    @property
    def treatments_(self) -> "Array":
        """The treatments."""
        return self._labels()

    def predict_outcomes(self, data: Any) -> "Array":
        """The expected outcome of each treatment, in the order of `treatments_`."""
        return self._scores(data)
