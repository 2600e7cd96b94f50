"""Choosing depth and cp on all rows. A sample supports only a smaller tree than the table does."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from duckopt.fit.finalize.pruning import TOLERANCE, collapse_points
from duckopt.fit.settings import Settings
from duckopt.model.splits import complexity_of
from duckopt.model.tree import Tree
from duckopt.predict.formulas import Vector
from duckopt.predict.sql.cases import leaf_parts
from duckopt.pushdown.hashing import chance
from duckopt.pushdown.sums import sum_by
from duckopt.pushdown.training_data import TrainingData
from duckopt.sqlgen.literals import double, integer
from duckopt.tasks.task import WEIGHT, Task
from duckopt_udfs.common.layout import Floats

# Of this many equal parts of the rows, the first few validate, each apart for a standard error.
_PARTS, _HELD_PARTS = 20, 5
_CP_STEPS = 100
# A depth is enough if it has all but this share of the gain of the best.
_NEARLY = 0.003
# A saving of fewer standard errors may be chance, and leaves the sample's choice standing.
_SIGNIFICANT = 3


class Retune(NamedTuple):
    """What tuning on the sample has settled only for the time being."""

    # The deepest tree to try, or None if the user gave the depth.
    most_depth: int | None
    # From the share of the loss that a tree saves, the least cp to try. None if the user gave cp.
    least_cp: Callable[[float], float] | None


class Holdout:
    """The table's rows in parts, by their validation column if any, else by group or value."""

    def __init__(self, training: TrainingData, task: Task, seed: int) -> None:
        self._training, self._task, columns = training, task, training.columns
        values = [columns.column(index) for index in range(len(training.features))]
        values = values if training.rows.group is None else [training.rows.group]
        # The salt differs from the sample's, whose rows would otherwise all be held out.
        draw = chance(values, training.source.dialect, 1 + seed % 2**30)
        n_parts = _PARTS if training.fold is None else _HELD_PARTS
        part = (draw * double(n_parts)).floor().cast("int64")
        self._is_held: Vector = part < _HELD_PARTS
        if training.fold is not None:
            self._is_held = (training.fold >= 0) & (training.fold % (_PARTS // _HELD_PARTS) == 0)
        self._part = columns.cases([(self._is_held, part)], integer(_HELD_PARTS))

    @property
    def fitting(self) -> TrainingData:
        """The rows, with no weight on those held out. Leaf minimums still count every row."""
        cases = self._training.columns.cases
        return self._training.reweigh(cases([(self._is_held, double(0))], double(1)))

    def choose(self, tree: Tree, settings: Settings, retune: Retune) -> Settings:
        """The depth and cp that cut a tree of the `fitting` rows to its best on the others."""
        *parts, fitted = self._sums(tree)
        held = [part for part in parts if part[0, WEIGHT] > 0]
        if not held or len(tree.nodes) == 1:
            return settings
        task, size = self._task, len(tree.nodes)
        children, sizes = np.zeros((size, 2), np.int64), np.zeros(size)
        for index, split in tree.splits():
            children[index], sizes[index] = tree.children(index), complexity_of(split)

        def gains_of(losses: Floats) -> Floats:
            return np.asarray((losses - losses[..., children].sum(axis=-1)) * (sizes > 0))

        gains = gains_of(task.losses(fitted)) / task.baseline(fitted[0])
        least = retune.least_cp(float(gains.sum())) if retune.least_cp else 0.0
        cps = (
            np.geomspace(max(least, TOLERANCE), 1, _CP_STEPS) if retune.least_cp else [settings.cp]
        )
        if settings.root_feature is not None:
            gains[0] = np.inf
        criterion, depths = task.validation_criterion, np.array(list(map(len, tree.paths())))
        savings = gains_of(np.array([task.held_out_loss(fitted, one, criterion) for one in held]))
        limits = range(1, tree.depth() + 1) if retune.most_depth else [settings.max_depth]
        points = np.array([collapse_points(children, gains, sizes * (depths < d)) for d in limits])
        # (depth, cp, part)
        saved = (points[:, None] > np.array(cps)[:, None]) @ savings.T
        totals = saved.sum(axis=2)
        depth = int(np.argmax(totals.max(axis=1) >= totals.max() - _NEARLY * abs(totals.max())))
        best = int(totals[depth].argmax())
        error = np.sqrt(len(held)) * saved[depth, best].std(ddof=len(held) > 1)
        if totals[depth, best] <= _SIGNIFICANT * error:
            return settings
        step = np.flatnonzero(totals[depth] >= totals[depth, best] - settings.se_tolerance * error)
        # Among equals, the middle leaves the final tree most room either way.
        cp = cps[step[-1] if settings.se_tolerance else step[len(step) // 2]]
        return dataclasses.replace(settings, max_depth=limits[depth], cp=float(cp))

    def _sums(self, tree: Tree) -> Floats:
        """(part, node, sum), with the fitting rows last."""
        # The row after the last node takes the leaves of other queries.
        sums = np.zeros((len(tree.nodes) + 1, _HELD_PARTS + 1, self._task.offsets[-1]))
        for leaf in leaf_parts(self._training.columns, tree):
            groups, own = sum_by(self._training.rows, self._task, [leaf, self._part])
            np.add.at(sums, tuple(groups.T), own)
        return np.asarray(tree.add_up(sums[:-1]).swapaxes(0, 1))
