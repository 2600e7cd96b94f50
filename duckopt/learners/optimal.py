"""What the optimal learners share. Each adds only its task."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from duckopt.errors import DuckoptError
from duckopt.learners.estimator import learner
from duckopt.learners.feature_rules import SplittingLearner
from duckopt.learners.feature_sets import FEATURE, by_feature, feature_mapping, select
from duckopt.learners.parameters import (
    COUNT_OR_SHARE,
    FLAG,
    POSITIVE,
    count_of,
    is_whole,
    number,
    parameter,
    whole,
)
from duckopt.model.limits import MAX_OPTIMAL_DEPTH
from duckopt.model.model import Model
from duckopt.model.schema import Feature

if TYPE_CHECKING:
    from duckopt.pushdown.cells import CellTable
    from duckopt.pushdown.profile import Profile
    from duckopt.tasks.rows import Rows
    from duckopt.tasks.task import Task
    from duckopt.training.drafts import Draft
    from duckopt.training.encoding import Encoding
    from duckopt.training.jobs import Crew
    from duckopt.training.optimal import Fitted
    from duckopt.training.runner import Runner
    from duckopt.training.settings import Settings


@learner
class OptimalTreeLearner(SplittingLearner):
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

    @abstractmethod
    def _task(self, rows: "Rows") -> "Task":
        """Set up the task on the training rows."""

    def _train(self, found: "Profile", runner: "Runner") -> Model:
        from duckopt.learners.optimal_fit import fit_candidates

        return fit_candidates([self], found, runner).model

    def _encode(
        self, cells: "CellTable", task: "Task", settings: "Settings", crew: "Crew"
    ) -> "Encoding":
        """The problem that tuning and the final search both solve."""
        from duckopt.training.encoding import Encoding

        return Encoding(cells, task, settings)

    def _fit_tree(
        self,
        found: "Profile",
        encoding: "Encoding",
        settings: "Settings",
        crew: "Crew",
        starts: Sequence["Draft"],
    ) -> "Fitted":
        """The final search, on all rows."""
        from duckopt.training.optimal import fit_tree

        return fit_tree(found, encoding, settings, crew, starts)

    def _finish(self, model: Model, found: "Profile", task: "Task") -> Model:
        """Add what the sums alone do not give, whenever the leaves have been fitted."""
        return model

    def _settings(self, found: "Profile") -> "Settings":
        """The parameters, resolved against the data."""
        from duckopt.training.settings import Settings

        rows, names = found.rows, [feature.name for feature in found.features]
        least = self.weighted_minbucket or 0.0
        if least and least < 1:
            least *= rows.aggregate(weight=rows.total())["weight"] * rows.weight_unit
        root = (
            None if self.root_feature is None else select(self.root_feature, names, "root_feature")
        )
        directions = self._directions(found.features)
        rules = enumerate(self._feature_rules(found))
        return Settings(
            rules=tuple(rule._replace(direction=directions.get(i, 0)) for i, rule in rules),
            max_depth=None if self.max_depth is None else int(self.max_depth),
            cp=None if self.cp is None else float(self.cp),
            minbucket=self._leaf_minimum(self.minbucket, rows.n_rows),
            min_weight=least / rows.weight_unit,
            restarts=int(self.ls_num_tree_restarts),
            categoric_restarts=int(self.ls_num_categoric_restarts),
            localsearch=bool(self.localsearch),
            scan_reversed=bool(self.ls_scan_reverse_split),
            warm_criterion=getattr(self, "ls_warmstart_criterion", None),
            root_feature=root[0] if root else None,
            seed=int(self.random_state),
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
