"""What the optimal learners share. Each adds only its task."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from msgspec.structs import replace

from duckopt.errors import DuckoptError
from duckopt.learners.base.estimator import learner
from duckopt.learners.base.learner import Learner
from duckopt.learners.feature_sets import FEATURE, All, feature_mapping, select
from duckopt.learners.parameters.declaration import (
    COUNT_OR_SHARE,
    FLAG,
    POSITIVE,
    Kind,
    check,
    count_of,
    declared,
    is_flag,
    is_number,
    is_whole,
    number,
    parameter,
    structure,
    whole,
)
from duckopt.learners.parameters.hyperplanes import (
    HYPERPLANE_CONFIG,
    formula_obstacle,
    plane_families,
    usable,
)
from duckopt.model.limits import MAX_OPTIMAL_DEPTH
from duckopt.model.model import Model
from duckopt.model.schema import find_column
from duckopt.model.serial import decode, encode
from duckopt.model.storage import read_model

if TYPE_CHECKING:
    from duckopt.fit.runner import Runner
    from duckopt.fit.settings import Settings
    from duckopt.fit.tuning.folds import Validation
    from duckopt.fit.tuning.selection import Candidate, Selection
    from duckopt.pushdown.training_data import TrainingData
    from duckopt.tasks.linear import LinearLeaves
    from duckopt.tasks.rows import Rows
    from duckopt.tasks.task import Task

CRITERION_DOC = "The loss that the tree minimises."
REGRESSION_FEATURES_DOC = "The features of a linear formula in each leaf. None: constant leaves."
_REFITTER = Kind(
    "text",
    "'lasso', 'logistic' or a linear model of scikit-learn",
    lambda value: isinstance(value, str) or hasattr(value, "fit"),
)
PATH = Kind("text", "a path", lambda value: isinstance(value, str | os.PathLike))


def _or_auto(kind: Kind) -> Kind:
    return structure(
        f"{kind.description}, or 'auto'",
        lambda value: value == "auto" if isinstance(value, str) else kind.accepts(value),
    )


def _is_model(value: Any) -> bool:
    return (
        is_flag(value)
        or isinstance(value, str | os.PathLike | Mapping)
        or hasattr(value, "to_json")
    )


@learner
class OptimalTreeLearner(Learner):
    """Minimises `loss(tree) / loss(single leaf) + cp * complexity` by local search."""

    family = "optimal"

    hyperplane_config: Any = parameter(
        None,
        HYPERPLANE_CONFIG,
        "Allows splits on a weighted sum of features. The simplest is {'sparsity': 'all'}.",
    )
    ls_num_hyper_restarts: int = parameter(
        5, whole(1), "The random planes that each search for a hyperplane starts from."
    )
    normalize_X: bool = parameter(
        True, FLAG, "Fit hyperplanes and penalise leaf slopes as if all features had one spread."
    )
    refit_learner: Any = parameter(
        None, _REFITTER, "A linear or logistic model to fit in each leaf of the finished tree."
    )
    max_depth: int | None = parameter(
        None, whole(0, MAX_OPTIMAL_DEPTH), "The most splits on any path. None: tuned."
    )
    cp: float | None = parameter(
        None, number(0), "The share of a single leaf's loss that a split must save. None: tuned."
    )
    max_leaf_nodes: int | None = parameter(
        None, whole(2), "The most leaves. With cp unset, tuning may choose fewer."
    )
    minbucket: float | None = parameter(
        None,
        COUNT_OR_SHARE,
        "The fewest rows in a leaf. None: 1 if cp is given, else chosen from the number of rows.",
    )
    weighted_minbucket: float | None = parameter(
        None, POSITIVE, "The least weight in a leaf, or below 1, the least share of all weight."
    )
    root_feature: Any = parameter(None, FEATURE, "The feature that the first split must use.")
    monotonic_cst: Any = parameter(
        None,
        feature_mapping("1, -1 or 0", lambda sign: is_whole(sign) and abs(sign) <= 1),
        "The features that predictions may only rise with (1), or only fall with (-1).",
    )
    cp_tuning_se_tolerance: float = parameter(
        0.0, number(0), "Tuning takes the largest cp within this many standard errors of the best."
    )
    teacher: bool | str = parameter(
        "auto",
        _or_auto(FLAG),
        "Choose the splits on an ensemble's predictions. 'auto': tuned if cp is unset, else off.",
    )
    shrinkage: float | str = parameter(
        "auto",
        _or_auto(number(0)),
        "Draws predictions towards their parents', in rows. 'auto': tuned if cp is unset, else 0.",
    )
    localsearch: bool = parameter(True, FLAG, "If false, grow one greedy tree and prune it.")
    prove: bool = parameter(
        False, FLAG, "Go on with branch and bound until the tree is proved optimal, or time_limit."
    )
    ls_num_tree_restarts: int = parameter(
        100, whole(1), "The number of starting trees. The rest of the search scales with it."
    )
    ls_num_categoric_restarts: int = parameter(
        10,
        whole(1),
        "Tries at a subset of more than 8 levels, where leaves predict several numbers.",
    )
    ls_scan_reverse_split: bool = parameter(
        False, FLAG, "Also look for a better split with a node's two subtrees swapped."
    )
    max_cells: int | None = parameter(
        None,
        whole(100),
        "Search a sample of about this many distinct rows if there are more. None: 32 MB of them.",
    )

    ls_ignore_errors: bool = parameter(
        False, FLAG, "Skip and report a restart that fails, and do not stop the fit."
    )
    checkpoint_dir: Any = parameter(
        None,
        PATH,
        "A folder to save progress in. The same fit goes on from there.",
        is_stored=False,
    )
    checkpoint_interval: int = parameter(
        10, whole(1), "Save a checkpoint after every so many trees.", is_stored=False
    )
    warm_start: Any = parameter(
        None,
        structure("a fitted learner, a model's JSON or file, or true for the last fit", _is_model),
        "An earlier tree to stay close to. It also supplies an unset max_depth or cp.",
        is_stored=False,
    )
    warm_start_penalty: float | None = parameter(
        None,
        number(0),
        "What changing one split must save of the objective. None: 10 / rows, or at least 0.002.",
    )

    @property
    def shrinkage_(self) -> float:
        """The shrinkage that was given or tuned."""
        return self.model_.summary.shrinkage

    def refit_leaves(self, data: Any, *targets: Any, **arguments: Any) -> Self:
        """Keep the splits, and fit the leaves to new rows. Targets default to the same columns.

        Takes the arguments of `fit`, and parameters to change, such as `criterion`. A leaf that no
        row reaches predicts as its parent does.
        """
        from duckopt.fit.refit import refit_leaves, with_model_features
        from duckopt.io.sources import open_source
        from duckopt.predict.outputs import feature_types, match_columns

        own = {one.name: arguments.pop(one.name) for one in declared(self) if one.name in arguments}
        changed, model = self.with_params(**own), self.model_
        given, weight, _ = self._bind(targets, arguments)
        data, names = match_columns(model, data), [feature.name for feature in model.features]
        types = feature_types(model)
        if weight is None and (column := model.summary.weight_column):
            with open_source(data, types=types) as source:
                weight = find_column(source.table.columns, column)
        given = self._or_fitted(given) | {"groups": given.get("groups")}
        opened = changed._training(data, given, weight, names, types=types)
        with opened as (training, runner), changed._prepare(training, runner) as training:
            training = with_model_features(training, model)
            model = refit_leaves(model, training, *changed._candidate(training), runner)
        return self.set_params(**own)._adopt(replace(model, **changed._identity()))

    def prune(
        self,
        data: Any = None,
        *targets: Any,
        cp: float | None = None,
        max_depth: int | None = None,
        **arguments: Any,
    ) -> Self:
        """Drop the splits that do not pay at `cp`, or lie below `max_depth`.

        With validation data and the other arguments of `score`, prune as far as scores best.
        """
        from duckopt.fit.refit import prune_by_score, prune_model

        if is_number(data):
            data, cp = None, data
        if data is None and (targets or arguments or (cp is None and max_depth is None)):
            raise DuckoptError("prune takes cp, max_depth, or validation data with its targets.")
        check("cp", cp or 0, number(0))
        check("max_depth", max_depth or 0, whole(0))
        directions = self._directions(self.model_.features)
        keeps_root = self.root_feature is not None
        model = prune_model(self.model_, directions, keeps_root, cp, max_depth)

        def score(pruned: Model) -> float:
            return self.with_params()._adopt(pruned).score(data, *targets, **arguments)

        is_scored = data is not None
        return self._adopt(
            prune_by_score(model, directions, keeps_root, score) if is_scored else model
        )

    def _train(self, training: "TrainingData", runner: "Runner") -> Model:
        return self._select([self._candidate(training)], training, runner).model

    def _select(
        self,
        candidates: Sequence["Candidate"],
        training: "TrainingData",
        runner: "Runner",
        plan: "Validation | None" = None,
        grid: dict[str, Any] | None = None,
    ) -> "Selection":
        """Fit the best candidate. `grid` is what a checkpoint needs to repeat a grid search."""
        from duckopt.fit.optimal.checkpoints import Checkpoint
        from duckopt.fit.optimal.jobs import JobRunner
        from duckopt.fit.tuning.selection import RESUMING, fit_optimal

        checkpoint = None
        if self.checkpoint_dir is not None:
            earlier, targets = self._earlier_model(), training.rows.targets.items()
            call = {
                "learner": self._identity()["learner"],
                "parameters": self._identity()["parameters"]
                | {"warm_start": earlier and encode(earlier)},
                "targets": {role: [one.name for one in columns] for role, columns in targets},
                "search": grid,
            }
            checkpoint = Checkpoint(
                self.checkpoint_dir, self.checkpoint_interval, call, RESUMING.get()
            )
        jobs = JobRunner(runner, checkpoint, self.ls_ignore_errors)
        return fit_optimal(training, candidates, jobs, plan)

    def _task(self, rows: "Rows") -> "Task":
        """Set up the task on the training rows."""
        raise NotImplementedError

    def _candidate(self, training: "TrainingData") -> "Candidate":
        """The task, with linear leaves if the parameters ask for them, and the settings."""
        from duckopt.fit.tuning.selection import Candidate

        settings, task = self._settings(training), self._task(training.rows)
        if linear := self._linear_leaves(training, task):
            task = task.with_linear_leaves(linear._replace(has_ridge=self.cp is None))
        return Candidate(task, settings)

    def _settings(self, training: "TrainingData") -> "Settings":
        """The parameters, resolved against the data."""
        from duckopt.fit.settings import PlaneSettings, Settings

        rows, names = training.rows, [feature.name for feature in training.features]
        least = self.weighted_minbucket or 0.0
        if least and least < 1:
            least *= rows.aggregate(weight=rows.total())["weight"] * rows.weight_unit
        root = (
            None if self.root_feature is None else select(self.root_feature, names, "root_feature")
        )
        depth, cp = self.max_depth, self.cp
        if earlier := self._earlier_model():
            depth = earlier.summary.max_depth if depth is None else depth
            cp = earlier.summary.cp if cp is None else cp
        directions = self._directions(training.features, training)
        rules = tuple(
            rule._replace(direction=directions.get(index, 0))
            for index, rule in enumerate(self._feature_rules(training))
        )
        families = plane_families(self.hyperplane_config, training.features, rules)
        penalty = self.warm_start_penalty
        return Settings(
            rules=rules,
            max_depth=None if depth is None else min(int(depth), MAX_OPTIMAL_DEPTH),
            cp=None if cp is None else float(cp),
            max_leaves=self.max_leaf_nodes and int(self.max_leaf_nodes),
            prove=bool(self.prove),
            minbucket=self._leaf_minimum(self.minbucket, rows.n_rows),
            min_weight=least / rows.weight_unit,
            restarts=int(self.ls_num_tree_restarts),
            categoric_restarts=int(self.ls_num_categoric_restarts),
            localsearch=bool(self.localsearch),
            scan_reversed=bool(self.ls_scan_reverse_split),
            warm_criterion=getattr(self, "ls_warmstart_criterion", None),
            root_feature=root[0] if root else None,
            seed=self._seed,
            planes=PlaneSettings(families, int(self.ls_num_hyper_restarts), bool(self.normalize_X)),
            max_cells=self.max_cells,
            se_tolerance=self.cp_tuning_se_tolerance,
            teacher=self._given_or_auto(self.teacher, bool),
            shrinkage=self._given_or_auto(self.shrinkage, float),
            earlier_model=earlier,
            change_penalty=max(10 / rows.n_rows, 0.002) if penalty is None else penalty,
            **self._refit_settings(training),
        )

    def _given_or_auto(self, given: Any, kind: type) -> Any:
        """A parameter whose 'auto' is None, for tuning, or off in a pure optimisation."""
        if given != "auto":
            return kind(given)
        return None if self.cp is None and not self.prove else kind(0)

    def _earlier_model(self) -> Model | None:
        """The model that `warm_start` stands for."""
        given = self.warm_start
        if given is None or is_flag(given):
            return self.model_ if given and self.__sklearn_is_fitted__() else None
        if isinstance(given, Mapping):
            given = json.dumps(given)
        if isinstance(given, str) and given.lstrip().startswith("{"):
            model = decode(given)
        else:
            model = read_model(given) if isinstance(given, str | os.PathLike) else given.model_
        if model.is_ensemble:
            raise DuckoptError("warm_start needs a single tree, and this model has many.")
        return model

    def _leaf_minimum(self, given: float | None, n_rows: float) -> int:
        """A minimum like `minbucket` as a count, given the number of rows that it draws on."""
        if given is not None:
            return max(1, math.ceil(round(count_of(given, n_rows), 9)))
        return 1 if self.cp is not None else max(1, round(n_rows ** (1 / 3) / 2))

    def _linear_leaves(self, training: "TrainingData", task: "Task") -> "LinearLeaves | None":
        from duckopt.pushdown.moments import describe_leaves

        features = self._leaf_features(training, None)
        return describe_leaves(training, task, features) if features else None

    def _leaf_features(self, training: "TrainingData", default: Any) -> tuple[int, ...]:
        """The features that leaves' formulas may read: `regression_features`, or else a default."""
        given = getattr(self, "regression_features", None)
        is_unset = given is None or (isinstance(given, list | tuple) and not given)
        if is_unset and default is None:
            return ()
        if self.monotonic_cst:
            raise DuckoptError(
                "monotonic_cst needs constant leaves: no regression_features or refit_learner."
            )
        obstacles = list(map(formula_obstacle, training.features, self._feature_rules(training)))
        chosen = default if is_unset else given
        return usable(chosen, training.features, obstacles, "regression_features")

    def _refit_settings(self, training: "TrainingData") -> dict[str, Any]:
        if self.refit_learner is None:
            return {}
        from duckopt.fit.finalize.refit_learner import check_refitter

        if self.estimator_type is None:
            raise DuckoptError(
                f"refit_learner needs a class or a number to fit, so it cannot serve {self.task}."
            )
        if getattr(self, "criterion", None) == "hinge":
            raise DuckoptError("refit_learner needs the criterion 'mse' or 'tweedie', not 'hinge'.")
        features, has_classes = self._leaf_features(training, All()), self.task == "classification"
        refitter = check_refitter(self.refit_learner, has_classes, len(features))
        return {"refitter": refitter, "refit_features": features}
