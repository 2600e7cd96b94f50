"""A greedy learner's parameters, and the steps that all greedy fits share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from duckopt.errors import DuckoptError
from duckopt.fit.assembly import assemble_model
from duckopt.fit.runner import Runner
from duckopt.fit.settings import FeatureRule
from duckopt.model.limits import MAX_TREE_DEPTH
from duckopt.model.model import Model
from duckopt.model.schema import Feature
from duckopt.pushdown.training_data import TrainingData
from duckopt.tasks.classification import Classification
from duckopt.tasks.regression import Regression, Tweedie
from duckopt.tasks.task import Task
from duckopt_udfs.greedy.layout import GrowthLimits

_UNLIMITED = 2**40
_CLASS_CRITERIA = {"gini": "gini", "entropy": "entropy", "log_loss": "entropy"}


@dataclass(frozen=True)
class GreedySettings:
    """How each tree grows. Names and units are scikit-learn's, with fractions made counts."""

    rules: tuple[FeatureRule, ...]
    # An impurity, or a loss of boosting.
    criterion: str
    max_depth: int | None
    max_leaf_nodes: int | None
    min_samples_split: int
    min_samples_leaf: int
    # Given the number of usable features.
    max_features: Callable[[int], float]
    max_bins: int | None
    seed: int
    splitter: str = "best"
    min_weight_fraction_leaf: float = 0.0
    min_impurity_decrease: float = 0.0
    ccp_alpha: float = 0.0
    max_surrogates: int = 0

    def task(self, training: TrainingData) -> Task:
        """The task that the criterion belongs to."""
        rows, [target] = training.rows, training.rows.targets["y"]
        if self.criterion in _CLASS_CRITERIA:
            return Classification(target, rows.labels(target), _CLASS_CRITERIA[self.criterion])
        if self.criterion != "poisson":
            return Regression(rows, target)
        if (task := Tweedie(rows, target, 1.0)).scale.high <= 0:
            raise DuckoptError(f"The Poisson loss needs a positive value in {target.name!r}.")
        return task

    def growth(self, n_features: int) -> GrowthLimits:
        """The limits as the kernels read them."""
        to_split = max(self.min_samples_split, 2 * self.min_samples_leaf)
        return GrowthLimits(
            max_depth=MAX_TREE_DEPTH if self.max_depth is None else self.max_depth,
            max_leaves=min(self.max_leaf_nodes or _UNLIMITED, _UNLIMITED),
            min_rows_to_split=min(to_split, _UNLIMITED),
            min_gain=self.min_impurity_decrease,
            max_features=max(int(min(self.max_features(max(n_features, 1)), n_features)), 1),
            is_random=self.splitter == "random",
            skips_missing=self.max_surrogates > 0,
        )

    def model(
        self,
        training: TrainingData,
        features: Sequence[Feature],
        runner: Runner,
        facts: dict[str, Any],
        **parts: Any,
    ) -> Model:
        """The model, from the `facts` and `parts` that are the learner's own."""
        shared = {
            "status": "time_limit" if runner.was_cut_short else "greedy",
            "max_depth": self.max_depth,
            "minbucket": self.min_samples_leaf,
        }
        return assemble_model(training, features, shared | facts, **parts)
