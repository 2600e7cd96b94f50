"""What CART, forests and boosting share. Parameters mean what they do in scikit-learn."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from duckopt.learners.base.estimator import learner
from duckopt.learners.base.learner import Learner
from duckopt.learners.parameters.declaration import (
    COUNT_OR_SHARE,
    RELATIVE,
    Kind,
    count_of,
    is_number,
    is_whole,
    parameter,
    structure,
    whole,
)
from duckopt.model.limits import MAX_TREE_DEPTH
from duckopt.model.model import Model
from duckopt.model.schema import Feature

if TYPE_CHECKING:
    from duckopt.fit.greedy.dataset import CodedRows
    from duckopt.fit.runner import Runner
    from duckopt.pushdown.training_data import TrainingData
    from duckopt.tasks.task import Task
    from duckopt_udfs.greedy.layout import Growth

_UNLIMITED = 2**40


def is_count_or_fraction(value: Any, least: int = 1) -> bool:
    """Whether a value is an integer, or a fraction up to 1.0, which then means all."""
    return value >= least if is_whole(value) else is_number(value) and 0 < value <= 1


def or_none(kind: Kind) -> Kind:
    """A kind that also takes None, for a parameter with another default."""
    return kind._replace(accepts=lambda value: value is None or kind.accepts(value))


DEPTH = or_none(whole(0, MAX_TREE_DEPTH))
BINS = whole(2, 65_000)
N_ESTIMATORS = whole(1, 100_000)
FEATURE_COUNT = or_none(
    structure(
        "a positive integer, a fraction up to 1.0, 'sqrt', 'log2' or 'all'",
        lambda v: v in RELATIVE if isinstance(v, str) else is_count_or_fraction(v),
    )
)
DEPTH_DOC = "The most splits on any path. None: no limit."
BINS_DOC = "The most intervals that a numeric feature is cut into."
FEATURE_COUNT_DOC = "How many features, drawn at random, each split may choose from. None: all."


@learner
class GreedyLearner(Learner):
    """A learner whose trees grow one best split at a time, on all rows."""

    max_depth: int | None = parameter(None, DEPTH, DEPTH_DOC)
    max_leaf_nodes: int | None = parameter(
        None, whole(2), "The most leaves in a tree. The best splits are made first."
    )
    min_samples_split: float = parameter(
        2,
        Kind(
            "number",
            "an integer of at least 2, or a fraction up to 1.0",
            lambda value: is_count_or_fraction(value, 2),
        ),
        "The fewest rows that a node needs to be split.",
    )
    min_samples_leaf: float = parameter(1, COUNT_OR_SHARE, "The fewest rows in a leaf.")
    max_features: Any = parameter(None, FEATURE_COUNT, FEATURE_COUNT_DOC)
    max_bins: int | None = parameter(255, BINS, BINS_DOC)

    def _task(self, training: "TrainingData") -> "Task":
        from duckopt.tasks.classification import Classification
        from duckopt.tasks.regression import Regression

        [target] = training.rows.targets["y"]
        if self.estimator_type == "regressor":
            return Regression(training.rows, target)
        criterion = "gini" if getattr(self, "criterion", "gini") == "gini" else "entropy"
        return Classification(target, training.rows.labels(target), criterion)

    def _read(self, training: "TrainingData", task: "Task", runner: "Runner") -> "CodedRows":
        """Every row as codes."""
        from duckopt.fit.greedy.dataset import read_rows

        rules = self._feature_rules(training)
        rows = read_rows(training, task, rules, self.max_bins and int(self.max_bins), runner)
        from duckopt.fit.settings import warn_of_levels

        warn_of_levels(rows.features, rules)
        return rows

    def _min_rows(self, n_rows: int) -> int:
        return min(math.ceil(count_of(self.min_samples_leaf, n_rows)), _UNLIMITED)

    def _growth(self, rows: "CodedRows") -> "Growth":
        from duckopt_udfs.greedy.layout import Growth

        to_split, wanted, count = self.min_samples_split, self.max_features, len(rows.mappers)
        if wanted is None or isinstance(wanted, str):
            wanted = RELATIVE[wanted or "all"](max(count, 1))
        elif not is_whole(wanted):
            wanted *= count
        to_split = to_split if is_whole(to_split) else math.ceil(to_split * rows.n_rows)
        return Growth(
            max_depth=MAX_TREE_DEPTH if self.max_depth is None else int(self.max_depth),
            max_leaves=int(min(self.max_leaf_nodes or _UNLIMITED, _UNLIMITED)),
            min_rows_to_split=int(min(max(to_split, 2 * self._min_rows(rows.n_rows)), _UNLIMITED)),
            min_gain=0.0,
            max_features=max(int(min(wanted, count)), 1),
        )

    def _finish(
        self,
        training: "TrainingData",
        features: Sequence[Feature],
        runner: "Runner",
        facts: Mapping[str, Any],
        **parts: Any,
    ) -> Model:
        """The model, from the `facts` and `parts` that are the learner's own."""
        shared = {
            "status": "time_limit" if runner.was_cut_short else "greedy",
            "max_depth": None if self.max_depth is None else int(self.max_depth),
            "minbucket": self._min_rows(training.rows.n_rows),
        }
        from duckopt.fit.assembly import assemble_model

        return assemble_model(training, features, shared | dict(facts), **parts)

    def _curve(self, name: str, option: str) -> Any:
        """A series that the fit kept, if the option asked for it."""
        import numpy as np

        if not (values := (self.model_.summary.curves or {}).get(name)):
            raise AttributeError(f"This {type(self).__name__} was not fitted with {option}.")
        return np.array(values)
