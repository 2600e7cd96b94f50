"""What the optimal learners share. Each adds only its task."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from duckopt.errors import DuckoptError
from duckopt.learners.base.estimator import learner
from duckopt.learners.feature_sets import FEATURE, by_feature, feature_mapping, select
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
from duckopt.learners.parameters.leaf_formulas import FormulaLearner
from duckopt.model.limits import MAX_OPTIMAL_DEPTH
from duckopt.model.model import Model
from duckopt.model.schema import Feature

if TYPE_CHECKING:
    from duckopt.fit.optimal.candidate_tree import CandidateTree
    from duckopt.fit.optimal.encoding import Encoding
    from duckopt.fit.optimal.jobs import JobRunner
    from duckopt.fit.optimal.search import SearchResult
    from duckopt.fit.runner import Runner
    from duckopt.fit.settings import Settings
    from duckopt.pushdown.cells import CellTable
    from duckopt.pushdown.training_data import TrainingData
    from duckopt.tasks.task import Task


PATH = Kind("text", "a path", lambda value: isinstance(value, str | os.PathLike))


def _is_model(value: Any) -> bool:
    return (
        is_flag(value)
        or isinstance(value, str | os.PathLike | Mapping)
        or hasattr(value, "to_json")
    )


@learner
class OptimalTreeLearner(FormulaLearner):
    """Minimises `loss(tree) / loss(single leaf) + cp * complexity` by local search."""

    family = "optimal"

    max_depth: int | None = parameter(
        None, whole(0, MAX_OPTIMAL_DEPTH), "The most splits on any path. None: tuned."
    )
    cp: float | None = parameter(
        None, number(0), "The share of a single leaf's loss that a split must save. None: tuned."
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
    localsearch: bool = parameter(True, FLAG, "If false, grow one greedy tree and prune it.")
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

    def refit_leaves(self, data: Any, *targets: Any, **arguments: Any) -> Self:
        """Keep the splits, and fit the leaves to new rows. Targets default to the same columns.

        Takes the arguments of `fit`, and parameters to change, such as `criterion`. A leaf that no
        row reaches predicts as its parent does.
        """
        from duckopt.fit.refit import refit_leaves

        own = {one.name: arguments.pop(one.name) for one in declared(self) if one.name in arguments}
        given, weight, _ = self._bind(targets, arguments)
        for role, names in self.model_.summary.targets.items():
            if given[role] is None:
                given[role] = list(names) if self.roles[role] else names[0]
        model = refit_leaves(self.with_params(**own), self.model_, data, given, weight)
        return self.set_params(**own)._adopt(model)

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
        from duckopt.fit.refit import pruned, pruned_by_score

        if is_number(data):
            data, cp = None, data
        if data is None and (targets or arguments or (cp is None and max_depth is None)):
            raise DuckoptError("prune takes cp, max_depth, or validation data with its targets.")
        check("cp", cp or 0, number(0))
        check("max_depth", max_depth or 0, whole(0))
        cut = self.with_params()._adopt(pruned(self, cp, max_depth))
        return self._adopt(
            cut.model_ if data is None else pruned_by_score(cut, data, targets, arguments)
        )

    def _earlier_model(self) -> Model | None:
        """The model that `warm_start` stands for."""
        from duckopt.catalog.storage import from_json, read_json

        given = self.warm_start
        if given is None or is_flag(given):
            return self.model_ if given and self.__sklearn_is_fitted__() else None
        if isinstance(given, Mapping):
            given = json.dumps(given)
        if isinstance(given, str | os.PathLike):
            given = (
                from_json(str(given)) if str(given).lstrip().startswith("{") else read_json(given)
            )
        model: Model = given.model_
        if model.is_ensemble:
            raise DuckoptError("warm_start needs a single tree, and this model has many.")
        return model

    def _train(self, training: "TrainingData", runner: "Runner") -> Model:
        from duckopt.fit.tuning.selection import fit_candidates

        return fit_candidates([self], training, runner).model

    def _encode(
        self, cells: "CellTable", task: "Task", settings: "Settings", job_runner: "JobRunner"
    ) -> "Encoding":
        """The problem that tuning and the final search both solve."""
        from duckopt.fit.optimal.encoding import Encoding

        return Encoding(cells, task, settings)

    def _fit_tree(
        self,
        training: "TrainingData",
        encoding: "Encoding",
        settings: "Settings",
        job_runner: "JobRunner",
        starts: Sequence["CandidateTree"],
    ) -> "SearchResult":
        """The final search, on all rows."""
        from duckopt.fit.optimal.search import fit_tree
        from duckopt.fit.optimal.warm_start import WarmStart

        earlier, penalty = self._earlier_model(), self.warm_start_penalty
        penalty = max(10 / training.rows.n_rows, 0.002) if penalty is None else penalty
        warm = None if earlier is None else WarmStart(earlier, penalty)
        return fit_tree(training, encoding, settings, job_runner, starts, warm)

    def _finish(self, model: Model, training: "TrainingData", task: "Task") -> Model:
        """Add what the sums alone do not give, whenever the leaves have been fitted."""
        return self._with_formulas(model, training, task, self.max_cells)

    def _settings(self, training: "TrainingData") -> "Settings":
        """The parameters, resolved against the data."""
        from duckopt.fit.settings import Settings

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
        directions = self._directions(training.features)
        rules = tuple(
            rule._replace(direction=directions.get(index, 0))
            for index, rule in enumerate(self._feature_rules(training))
        )
        return Settings(
            rules=rules,
            max_depth=None if depth is None else min(int(depth), MAX_OPTIMAL_DEPTH),
            cp=None if cp is None else float(cp),
            minbucket=self._leaf_minimum(self.minbucket, rows.n_rows),
            min_weight=least / rows.weight_unit,
            restarts=int(self.ls_num_tree_restarts),
            categoric_restarts=int(self.ls_num_categoric_restarts),
            localsearch=bool(self.localsearch),
            scan_reversed=bool(self.ls_scan_reverse_split),
            warm_criterion=getattr(self, "ls_warmstart_criterion", None),
            root_feature=root[0] if root else None,
            seed=int(self.random_state),
            planes=self._plane_settings(training.features, rules),
        )

    def _directions(self, features: Sequence[Feature]) -> dict[int, int]:
        """The monotonic constraints, by feature."""
        given = by_feature(self.monotonic_cst, [one.name for one in features], "monotonic_cst")
        directions = {index: int(sign) for index, sign in given.items() if sign}
        for index in directions:
            if features[index].scale == "categoric":
                name = features[index].name
                raise DuckoptError(f"monotonic_cst cannot apply to {name!r}, which has no order.")
        return directions

    def _leaf_minimum(self, given: float | None, n_rows: float) -> int:
        """A minimum like `minbucket` as a count, given the number of rows that it draws on."""
        if given is not None:
            return max(1, math.ceil(round(count_of(given, n_rows), 9)))
        return 1 if self.cp is not None else max(1, round(n_rows ** (1 / 3) / 2))
