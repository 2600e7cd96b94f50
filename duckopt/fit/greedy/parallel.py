"""Growing one greedy tree on several threads.

A node's split depends only on its rows and its seed. So unless the leaves are rationed, each leaf
that waits for a split can grow into a *bough* on its own, and be grafted back.
"""

from functools import partial

import numpy as np

from duckopt.fit.greedy.grower import ALL_SPLITS, extend, sprout, trimmed
from duckopt.fit.runner import Runner
from duckopt_udfs.common.layout import Ints
from duckopt_udfs.greedy.layout import (
    FORK,
    NODES,
    QUEUED,
    SIDES,
    GrowerInputs,
    GrowerWorkspace,
    GrowingTree,
    new_grower_workspace,
)

# More boughs than threads, so that none is left alone with a large one at the end.
_BOUGHS_PER_THREAD = 3


def spread(
    inputs: GrowerInputs, workspace: GrowerWorkspace, tree: GrowingTree, runner: Runner
) -> GrowingTree:
    """Grow a planted tree in full, to what `extend` would make of it but for the node numbers."""
    [tree] = runner.map(partial(extend, inputs, workspace, n_splits=0), [tree])
    tree = trimmed(tree)
    most_rows = tree.nodes["stop"][0] / (_BOUGHS_PER_THREAD * runner.n_threads)
    waiting = tree.queue[: tree.sizes[QUEUED]]
    while len(waiting):
        n_rows = (tree.nodes["stop"] - tree.nodes["start"])[waiting]
        waiting, n_large = waiting[np.argsort(-n_rows)], int((n_rows > most_rows).sum())
        leaves, waiting = np.split(waiting, [n_large or len(waiting)])
        grow = partial(_bough, inputs, workspace, tree, 1 if n_large else ALL_SPLITS, runner.abort)
        tree, queued = _graft(tree, leaves, runner.map(grow, leaves.tolist()))
        waiting = np.concatenate([waiting, queued])
    return tree


def _bough(
    inputs: GrowerInputs,
    workspace: GrowerWorkspace,
    tree: GrowingTree,
    n_splits: int,
    halt: Ints,
    leaf: int,
) -> GrowingTree:
    """What grows from a queued leaf. It rearranges only that leaf's span of `plot.rows`."""
    fork, bough = tree.nodes[leaf], sprout(inputs, workspace)
    sides = tree.sides[fork["sides"] :][: inputs.table.n_free[fork["feature"]]]
    bough.nodes[0], bough.sums[0], bough.sides[: len(sides)] = fork, tree.sums[leaf], sides
    bough.nodes["sides"][0] = 0
    bough.sizes[[NODES, QUEUED, SIDES]] = 1, 1, len(sides)
    own = new_grower_workspace(inputs, fork["stop"] - fork["start"])._replace(rows=workspace.rows)
    return trimmed(extend(inputs, own, bough, halt, n_splits))


def _graft(tree: GrowingTree, leaves: Ints, boughs: list[GrowingTree]) -> tuple[GrowingTree, Ints]:
    """The tree with each bough in the place of its leaf, and the boughs' queued leaves."""
    # The root of a bough is in the tree already.
    node_offset, side_offset, queued = len(tree.nodes) - 1, len(tree.sides), []
    for leaf, bough in zip(leaves, boughs, strict=True):
        bough.nodes["lower"][bough.nodes["lower"] > 0] += node_offset
        bough.nodes["sides"] += side_offset
        tree.nodes[leaf] = bough.nodes[0]
        queued.append(bough.queue[: bough.sizes[QUEUED]] + node_offset)
        node_offset += len(bough.nodes) - 1
        side_offset += len(bough.sides)
    grown = tree._replace(
        nodes=np.concatenate([tree.nodes, *(bough.nodes[1:] for bough in boughs)], dtype=FORK),
        sums=np.concatenate([tree.sums, *(bough.sums[1:] for bough in boughs)]),
        sides=np.concatenate([tree.sides, *(bough.sides for bough in boughs)]),
    )
    grown.sizes[[NODES, SIDES]] = len(grown.nodes), len(grown.sides)
    return grown, np.concatenate(queued)
