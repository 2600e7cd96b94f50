"""Reading a fitted learner."""

from typing import Any

from duckopt.learners.estimator import learner
from duckopt.learners.predictor import Predictor


@learner
class Explainer(Predictor):
    """The tree as text and as rules."""

    def __str__(self) -> str:
        from duckopt.explain.text import describe

        return describe(self.model_) if self.__sklearn_is_fitted__() else repr(self)

    def rules(self) -> Any:
        """An Arrow table with a row per leaf: its id, its SQL condition, its rows and outputs."""
        from duckopt.explain.rules import rules_table

        self._require_single_tree("rules")
        return rules_table(self.model_)
