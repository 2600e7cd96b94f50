"""Surrogate splits: where a split's feature is missing, the features that best imitate it decide.

A surrogate is a stump that classifies the node's rows by the side that they took.
"""

import numpy as np

from duckopt.fit.greedy.dataset import CodedRows
from duckopt.fit.greedy.grower import TreeWriter, extend, start_tree, trimmed
from duckopt.fit.greedy.impurities import limited_loss
from duckopt.model.splits import Subset, Surrogate, Threshold
from duckopt.tasks.task import Term
from duckopt_udfs.common import losses
from duckopt_udfs.common.layout import Bytes, Flags, Indices, Ints
from duckopt_udfs.greedy.layout import (
    ABSENT,
    NODES,
    QUEUED,
    Entries,
    GrowerInputs,
    GrowerWorkspace,
    GrowingTree,
    GrowthLimits,
    new_grower_workspace,
)


def grow_with_surrogates(
    rows: CodedRows,
    inputs: GrowerInputs,
    workspace: GrowerWorkspace,
    tree: GrowingTree,
    limit: int,
    halt: Ints,
) -> tuple[GrowingTree, dict[int, tuple[Surrogate, ...]]]:
    """Grow a tree one split at a time. Returns it, and each split's surrogates by node."""
    finder, surrogates = _SurrogateFinder(rows, inputs, limit), {}
    tree = extend(inputs, workspace, tree, halt, n_splits=0)
    while tree.sizes[QUEUED] and not halt[0]:
        if (tree.sizes[NODES] + 1) // 2 >= inputs.growth.max_leaves:
            break
        node = int(tree.queue[0])
        members = workspace.rows[tree.nodes["start"][node] : tree.nodes["stop"][node]]
        surrogates[node], row_sides = finder.find(tree, node, members)
        tree = extend(inputs, workspace, tree, halt, n_splits=1, row_sides=row_sides)
    return tree, surrogates


class _SurrogateFinder:
    def __init__(self, rows: CodedRows, inputs: GrowerInputs, limit: int) -> None:
        self._rows, self._limit = rows, limit
        self._writer = TreeWriter(rows.mappers, cuts_at_codes=True)
        weights, nothing = inputs.entries.weights, np.zeros(0)
        self._stumps = inputs._replace(
            entries=Entries(np.zeros(len(rows), np.uint16), weights, nothing, nothing),
            loss=limited_loss(Term(losses.MISCLASSIFICATION, 0, 2), 2, 1, 0.0),
            growth=GrowthLimits(1, 2, 2, 1e-9, 1, skips_missing=True),
            n_slots=2,
            shift=1,
        )
        self._workspace = new_grower_workspace(self._stumps, len(rows))

    def find(
        self, tree: GrowingTree, node: int, members: Indices
    ) -> tuple[tuple[Surrogate, ...], Bytes]:
        """The surrogates of a node's split, best first, and the side of each of its rows."""
        row_sides, is_decided = self._sides(tree, node, members)
        known, weights = members[is_decided], self._stumps.entries.weights
        self._stumps.entries.slots[known] = row_sides[is_decided]
        ranked = []
        for feature in range(len(self._rows.mappers)):
            if feature == tree.nodes["feature"][node]:
                continue
            inputs = self._stumps._replace(features=np.array([feature]))
            stump = extend(
                inputs, self._workspace, start_tree(inputs, self._workspace, known, 0), n_splits=0
            )
            if stump.sizes[QUEUED]:
                ranked.append((-round(stump.nodes["gain"][0], 9), feature, trimmed(stump)))
        surrogates: list[Surrogate] = []
        is_known = is_decided.copy()
        for _, _, stump in sorted(ranked, key=lambda one: one[:2]):
            [(split, _)] = self._writer.splits(stump, stump.nodes)
            if len(surrogates) == self._limit or not isinstance(split, Threshold | Subset):
                continue
            own, is_present = self._sides(stump, 0, members)
            judged = is_present & is_known
            agreement = float(
                np.average((own == row_sides)[judged], weights=weights[members[judged]])
            )
            is_reversed = agreement < 0.5
            surrogates.append(Surrogate(split, is_reversed, max(agreement, 1 - agreement)))
            row_sides = np.where(is_present & ~is_decided, own ^ is_reversed, row_sides)
            is_decided |= is_present
        return tuple(surrogates), row_sides.astype(np.uint8)

    def _sides(self, tree: GrowingTree, node: int, members: Indices) -> tuple[Bytes, Flags]:
        """Each row's side at a split, and whether it has the split's feature."""
        record = tree.nodes[node]
        codes = self._rows.codes[record["feature"]][members]
        n_free = self._rows.mappers[record["feature"]].n_free
        sides = tree.sides[record["sides"] : record["sides"] + n_free] % ABSENT
        row_sides = np.where(
            codes < n_free, sides[np.minimum(codes, n_free - 1)], codes > record["cut"]
        )
        return row_sides, codes > 0
