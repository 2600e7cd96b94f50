"""Growing one greedy tree on several threads.

A node's split depends only on its rows and its seed. So unless the number of leaves is limited,
each queued leaf can grow into a subtree on its own, which then replaces it.
"""

from functools import partial

import numpy as np

from duckopt.fit.greedy.grower import ALL_SPLITS, allocate_tree, extend, trimmed
from duckopt.fit.runner import Runner
from duckopt_udfs.common.layout import Indices, Ints
from duckopt_udfs.greedy.layout import (
    NODE,
    NODES,
    QUEUED,
    SIDES,
    GrowerInputs,
    GrowerWorkspace,
    GrowingTree,
    new_grower_workspace,
)

# More subtrees than threads, so that none is left alone with a large one at the end.
_SUBTREES_PER_THREAD = 3


def grow_in_parallel(
    inputs: GrowerInputs, workspace: GrowerWorkspace, tree: GrowingTree, runner: Runner
) -> GrowingTree:
    """Grow a started tree in full, to what `extend` would make of it but for the node numbers."""
    [tree] = runner.map(partial(extend, inputs, workspace, n_splits=0), [tree])
    tree = trimmed(tree)
    most_rows = tree.nodes["stop"][0] / (_SUBTREES_PER_THREAD * runner.n_threads)
    waiting = tree.queue[: tree.sizes[QUEUED]]
    while len(waiting):
        n_rows = (tree.nodes["stop"] - tree.nodes["start"])[waiting]
        waiting, n_large = waiting[np.argsort(-n_rows)], int((n_rows > most_rows).sum())
        leaves, waiting = np.split(waiting, [n_large or len(waiting)])
        grow = partial(
            grow_subtree, inputs, workspace.rows, tree, 1 if n_large else ALL_SPLITS, runner.abort
        )
        tree, queued = attach(tree, leaves, runner.map(grow, leaves.tolist()))
        waiting = np.concatenate([waiting, queued])
    return tree


def grow_subtree(
    inputs: GrowerInputs, rows: Indices, tree: GrowingTree, n_splits: int, halt: Ints, leaf: int
) -> GrowingTree:
    """What grows from a queued leaf. It rearranges only that leaf's span of `rows`."""
    record, subtree = tree.nodes[leaf], allocate_tree(inputs)
    sides = tree.sides[record["sides"] :][: inputs.table.n_free[record["feature"]]]
    subtree.nodes[0], subtree.sums[0], subtree.sides[: len(sides)] = record, tree.sums[leaf], sides
    subtree.nodes["sides"][0] = 0
    subtree.sizes[[NODES, QUEUED, SIDES]] = 1, 1, len(sides)
    own = new_grower_workspace(inputs, record["stop"] - record["start"])._replace(rows=rows)
    return trimmed(extend(inputs, own, subtree, halt, n_splits))


def attach(
    tree: GrowingTree, leaves: Ints, subtrees: list[GrowingTree]
) -> tuple[GrowingTree, Ints]:
    """The tree with each subtree in the place of its leaf, and the subtrees' queued leaves."""
    # The root of a subtree is in the tree already.
    node_offset, side_offset, queued = len(tree.nodes) - 1, len(tree.sides), []
    for leaf, subtree in zip(leaves, subtrees, strict=True):
        subtree.nodes["lower"][subtree.nodes["lower"] > 0] += node_offset
        subtree.nodes["sides"] += side_offset
        tree.nodes[leaf] = subtree.nodes[0]
        queued.append(subtree.queue[: subtree.sizes[QUEUED]] + node_offset)
        node_offset += len(subtree.nodes) - 1
        side_offset += len(subtree.sides)
    grown = tree._replace(
        nodes=np.concatenate(
            [tree.nodes, *(subtree.nodes[1:] for subtree in subtrees)], dtype=NODE
        ),
        sums=np.concatenate([tree.sums, *(subtree.sums[1:] for subtree in subtrees)]),
        sides=np.concatenate([tree.sides, *(subtree.sides for subtree in subtrees)]),
    )
    grown.sizes[[NODES, SIDES]] = len(grown.nodes), len(grown.sides)
    return grown, np.concatenate(queued)
