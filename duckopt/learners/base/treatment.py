"""What prescription and policy trees share."""

from typing import TYPE_CHECKING, Any

from duckopt.learners.base.estimator import learner
from duckopt.learners.base.optimal import OptimalTreeLearner
from duckopt.model.heads import TreatmentHead

if TYPE_CHECKING:
    from duckopt.predict.arrays.rows import Array


@learner
class TreatmentLearner(OptimalTreeLearner):
    """A tree whose `predict` gives a treatment."""

    head_type = TreatmentHead

    @property
    def treatments_(self) -> "Array":
        """The treatments."""
        return self._labels()

    def predict_outcomes(self, data: Any) -> "Array":
        """The expected outcome of each treatment, in the order of `treatments_`."""
        return self._scores(data)
