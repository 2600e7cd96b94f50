"""What all learners share: the steps of a fit, its facts, and saving."""

import dataclasses
import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, ClassVar, Self

from msgspec.structs import replace

from duckopt.errors import DuckoptError
from duckopt.files import PathLike, write_text
from duckopt.learners.base.estimator import learner
from duckopt.learners.base.evaluator import Evaluator
from duckopt.learners.base.explainer import Explainer
from duckopt.learners.parameters.declaration import (
    FLAG,
    JOBS,
    POSITIVE,
    is_list,
    is_mapping,
    is_number,
    pairs_of,
    parameter,
    whole,
)
from duckopt.model.heads import ClassHead, ValueHead
from duckopt.model.model import Model, Status
from duckopt.model.serial import encode

if TYPE_CHECKING:
    from duckopt.fit.runner import Runner
    from duckopt.io.sources import Types
    from duckopt.pushdown.training_data import TrainingData


@learner
class Learner(Explainer, Evaluator, ABC):
    """A learner turns a profiled table into a model, in `_train`."""

    # What SQL, dbt and the command line choose it by: `learner`, `task` and `maximize`.
    family: ClassVar[str]
    task: ClassVar[str]
    maximizes: ClassVar[bool | None] = None
    # None for a classifier or a regressor.
    head_type: ClassVar[type | None] = None

    random_state: int = parameter(0, whole(0), "The seed of every random choice.")
    n_jobs: int | None = parameter(
        None, JOBS, "Threads for the search. None or -1 uses all cores.", is_stored=False
    )
    time_limit: float | None = parameter(
        None, POSITIVE, "Seconds after which the fit returns the best model so far."
    )
    show_progress: bool | None = parameter(
        None, FLAG, "Show a progress bar. None: on a terminal or in a notebook.", is_stored=False
    )
    treat_unknown_level_missing: bool = parameter(
        True, FLAG, "Score a level that training never saw as missing. If false, it is an error."
    )

    @classmethod
    def fits_heads(cls, model: Model) -> bool:
        """Whether a model has the heads that this learner's methods read."""
        kind = cls.head_type or (ClassHead if cls.estimator_type == "classifier" else ValueHead)
        names = model.summary.targets.values()
        return all(names) and all(isinstance(head, kind) for head in model.heads)

    def fit(
        self,
        data: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        features: Sequence[str] | None = None,
    ) -> Self:
        """Fit to a table, array or file. `y` and `sample_weight` are column names or arrays."""
        return self._fit(data, {"y": y}, sample_weight, features)

    def _fit(
        self,
        data: Any,
        targets: Mapping[str, Any],
        sample_weight: Any,
        features: Sequence[str] | None,
    ) -> Self:
        with self._training(data, targets, sample_weight, features) as (training, runner):
            return self._adopt(self._stamp(self._train(training, runner)))

    @abstractmethod
    def _train(self, training: "TrainingData", runner: "Runner") -> Model:
        """Aggregate, search and finish."""

    @contextmanager
    def _training(
        self,
        data: Any,
        targets: Mapping[str, Any],
        sample_weight: Any,
        features: Sequence[str] | None,
        validation: Any = None,
        types: "Types | None" = None,
    ) -> Iterator[tuple["TrainingData", "Runner"]]:
        """Check the parameters, start the clock, and open and profile the data."""
        from duckopt.fit.runner import Runner
        from duckopt.io.inputs import open_inputs
        from duckopt.pushdown.training_data import FOLD_ROLE, WEIGHT_ROLE, profile

        self.check_params()
        names = [features] if isinstance(features, str) else features
        if names is not None and not (is_list(names) and all(isinstance(n, str) for n in names)):
            raise DuckoptError(f"features must be a list of column names, but is {features!r}.")
        by_label = self._is_by_label(sample_weight)
        weight = None if by_label else sample_weight
        roles = self._arguments(targets) | {WEIGHT_ROLE: weight, FOLD_ROLE: validation}
        with (
            Runner(self.n_jobs, self.time_limit, self.show_progress) as runner,
            open_inputs(data, roles, types) as inputs,
        ):
            attended = dataclasses.replace(inputs, source=runner.monitor(inputs.source))
            training = profile(attended, None if names is None else list(names))
            yield (self._weigh_labels(training, sample_weight) if by_label else training), runner

    def _bind(
        self, positional: Sequence[Any], named: Mapping[str, Any]
    ) -> tuple[dict[str, Any], Any, Any]:
        """What `fit` takes after the data, as the targets by role, the weight and the features."""
        try:
            given = inspect.signature(self.fit).bind(None, *positional, **named).arguments
        except TypeError as error:
            raise DuckoptError(
                f"These are no arguments for {type(self).__name__}: {error}."
            ) from None
        del given["data"]
        weight, features = given.pop("sample_weight", None), given.pop("features", None)
        return dict.fromkeys(self.roles) | given, weight, features

    @staticmethod
    def _is_by_label(weight: Any) -> bool:
        return isinstance(weight, Mapping) or (isinstance(weight, str) and weight == "autobalance")

    def _weigh_labels(self, training: "TrainingData", weights: Any) -> "TrainingData":
        """Apply a weight per class: those given, or those that make the classes equal."""
        from duckopt.sqlgen.literals import double, literal

        if self.estimator_type != "classifier" or len(training.rows.targets["y"]) > 1:
            raise DuckoptError("Weights by label need a classifier with one target.")
        [target] = training.rows.targets["y"]
        labels = training.rows.labels(target)
        if weights == "autobalance":
            present = labels.weights[labels.weights > 0]
            factors = [present.mean() / own if own else 1.0 for own in labels.weights]
        elif is_mapping(weights, lambda value: is_number(value) and value > 0):
            given = {labels.position(key, "sample_weight"): v for key, v in pairs_of(weights)}
            factors = [given.get(index, 1.0) for index in range(len(labels.values))]
        else:
            raise DuckoptError("Each weight by label in sample_weight must be a positive number.")
        keys = map(literal, labels.keys.to_pylist())
        branches = [(target.column == key, double(f)) for key, f in zip(keys, factors, strict=True)]
        return training.reweigh(training.columns.cases(branches, double(1)))

    def _stamp(self, model: Model) -> Model:
        """A model from `fit/`, with this learner's name and parameters."""
        is_strict = not self.treat_unknown_level_missing
        features = tuple(
            replace(
                one, refuses_unknown=one.scale != "numeric" and (is_strict or one.refuses_missing)
            )
            for one in model.features
        )
        name, parameters = type(self).__name__, self.stored_params()
        return replace(model, learner=name, parameters=parameters, features=features)

    def to_json(self) -> str:
        """The model as JSON text, which `duckopt.from_json` reads."""
        return encode(self.model_)

    def write_json(self, path: PathLike) -> None:
        """Save the model for `duckopt.read_json`. The file is replaced whole or not at all."""
        write_text(path, self.to_json() + "\n")

    def get_n_leaves(self) -> int:
        """The number of leaves, in all trees."""
        return sum(len(tree.leaves()) for tree in self.model_.trees)

    def get_depth(self) -> int:
        """The most splits on any path."""
        return max(tree.depth() for tree in self.model_.trees)

    @property
    def status_(self) -> Status:
        """`optimal` only if that is proved, else `local_optimum`, `greedy` or `time_limit`."""
        return self.model_.summary.status

    @property
    def objective_(self) -> float:
        """The loss on all training rows over that of a single leaf, plus cp times complexity."""
        return self.model_.summary.objective

    @property
    def cp_(self) -> float:
        """The cp that was given or tuned."""
        return self.model_.summary.cp

    @property
    def max_depth_(self) -> int | None:
        """The depth limit that was given or tuned."""
        return self.model_.summary.max_depth

    @property
    def feature_importances_(self) -> Any:
        """Each feature's share of the fall in loss, in the order of the features."""
        import numpy as np

        from duckopt.report.importance import importances

        return np.array(importances(self.model_))

    @property
    def n_features_in_(self) -> int:
        """The number of features."""
        return len(self.model_.features)

    @property
    def feature_names_in_(self) -> Any:
        """The features' names, if the data had any."""
        import numpy as np

        if not self.model_.summary.named_features:
            raise AttributeError("This learner was fitted on an array, which has no names.")
        return np.array([feature.name for feature in self.model_.features], object)


@learner
class Classifier(Learner):
    """What every classifier of one target adds."""

    estimator_type = "classifier"
    task = "classification"

    @property
    def classes_(self) -> Any:
        """The classes, sorted."""
        return self._labels()

    def predict_proba(self, data: Any) -> Any:
        """A column per class, in the order of `classes_`."""
        return self._scores(data)
