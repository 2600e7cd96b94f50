"""The node move: keep both subtrees of a node, and find the best split above them.

With the leaves' predictions held fixed, each cell has one number, its *regret* on the lower side:
its cost in the leaf that it would reach there, less its cost on the upper side. The best split
minimises the summed regret of the cells that it sends down, which one running sum per feature
finds exactly, whatever the loss and however many leaves there are.
"""

from duckopt_udfs._numba.jit import inline, kernel
from duckopt_udfs.common.formula_workspace import LeafWorkspace
from duckopt_udfs.common.layout import (
    LEAF,
    Bytes,
    Cells,
    Floats,
    Indices,
    Problem,
    Scratch,
    Span,
    Tree,
)
from duckopt_udfs.common.losses import fill_gradients
from duckopt_udfs.common.routing import find_leaf, side_of
from duckopt_udfs.linear.leaf_models import loss_by_model
from duckopt_udfs.search.constraints import (
    is_fixed,
    is_forced,
    may_split,
)
from duckopt_udfs.search.stumps import place_cut
from duckopt_udfs.search.trees import complexity, linearized_cost, list_nodes, members
from duckopt_udfs.search.workspace import Work


@kernel
def fill_leaf_gradients(
    problem: Problem, scratch: Scratch, tree: Tree, top: int, gradients: Floats
) -> float:
    """Write the gradients of a subtree's leaves, by node, and return its complexity."""
    size = 0.0
    for node in scratch.nodes[: list_nodes(tree, top, scratch.nodes)]:
        if tree.nodes[node]["feature"] == LEAF:
            fill_gradients(problem.loss, scratch.lanes, tree.sums[node], gradients[node])
        else:
            size += complexity(tree, node)
    return size


@inline
def _cost_below(
    problem: Problem, work: Work, linear: LeafWorkspace | None, tree: Tree, top: int, cell: int
) -> float:
    """A cell's cost in the leaf that it reaches from `top`."""
    leaf = find_leaf(problem.cells, tree, top, cell)
    if linear is not None and tree.models.shape[2]:
        return loss_by_model(problem.cells, problem.loss, linear, cell, tree.models[leaf])
    return linearized_cost(problem.cells, cell, work.gradients[leaf])


@kernel
def fill_regrets(
    problem: Problem, work: Work, tree: Tree, node: int, rows: Indices
) -> tuple[float, float]:
    """Write the cells' regrets. Returns their sum over the current lower side, and over all."""
    cells, linear, regrets = problem.cells, work.scratch.linear, work.regrets
    present, whole = 0.0, 0.0
    for cell in rows:
        lower = _cost_below(problem, work, linear, tree, 2 * node, cell)
        upper = _cost_below(problem, work, linear, tree, 2 * node + 1, cell)
        regrets[cell] = lower - upper
        present += (lower - upper) * (1 - side_of(cells, tree, node, cell))
        whole += lower - upper
    return present, whole


@inline
def _scan_free(
    cells: Cells, feature: int, rows: Indices, regrets: Floats, sign: float, sides: Bytes
) -> tuple[int, float]:
    """Send each free code to the side that it prefers. Returns their cells, and the regret."""
    codes = cells.codes[feature]
    position, regret = 0, 0.0
    while position < len(rows) and codes[rows[position]] < cells.n_free[feature]:
        code, own = codes[rows[position]], 0.0
        while position < len(rows) and codes[rows[position]] == code:
            own += regrets[rows[position]]
            position += 1
        own *= sign
        regret += min(own, 0.0)
        if len(sides) and own != 0.0:
            sides[code] = own > 0.0
    return position, regret


@inline
def _scan_ordered(
    codes: Indices, rows: Indices, regrets: Floats, sign: float, bound: float
) -> tuple[int, float]:
    """The prefix of `rows` with the least regret, or -1 if none is under `bound`."""
    best, running = -1, 0.0
    if bound > 0.0:
        best, bound = 0, 0.0
    for position in range(len(rows)):
        cell = rows[position]
        running += sign * regrets[cell]
        if running < bound and (
            position + 1 == len(rows) or codes[cell] != codes[rows[position + 1]]
        ):
            best, bound = position + 1, running
    # Cells with no regret make a plateau. Its middle leaves both subtrees most room.
    end = best
    while 0 < end < len(rows) and regrets[rows[end]] == 0.0:
        end += 1
    middle = (best + end) // 2
    while middle > best and codes[rows[middle - 1]] == codes[rows[middle]]:
        middle -= 1
    return middle, bound


@kernel
def split_by_regret(
    problem: Problem, tree: Tree, node: int, span: Span, regrets: Floats, sign: float, bound: float
) -> float:
    """Give a node the split of least regret, if that is under `bound`. Returns it, or else `bound`.

    A sign of -1 searches for the split that would suit the subtrees if they were swapped.
    """
    cells, rules, record = problem.cells, problem.rules, tree.nodes[node]
    for feature in range(len(cells.codes)):
        if not may_split(rules, tree, node, feature):
            continue
        rows = span.lists[feature][span.start : span.stop]
        start, free = _scan_free(cells, feature, rows, regrets, sign, tree.sides[node][:0])
        limit = bound - rules.tolerance - free
        n_lower, regret = _scan_ordered(cells.codes[feature], rows[start:], regrets, sign, limit)
        if n_lower >= 0:
            bound = free + regret
            record["feature"] = feature
            record["cut"] = place_cut(cells, feature, rows[start:], n_lower)
            _scan_free(cells, feature, rows, regrets, sign, tree.sides[node])
    return bound


@kernel
def best_node_move(
    problem: Problem, work: Work, tree: Tree, node: int, span: Span
) -> tuple[int, float]:
    """Find the best node move on an evaluated subtree, and say what is left to do.

    Returns 0 if there is none; 1 if the node has a new split; -1 if it has one and its subtrees
    must be swapped; or the child that should take the node's place. Also returns the regret
    after that move, with any penalty beyond that of one parallel split.
    """
    rules, scratch, gradients, regrets = problem.rules, work.scratch, work.gradients, work.regrets
    lower_splits = fill_leaf_gradients(problem, scratch, tree, 2 * node, gradients)
    upper_splits = fill_leaf_gradients(problem, scratch, tree, 2 * node + 1, gradients)
    least, whole = fill_regrets(problem, work, tree, node, members(span))
    least += rules.penalty * (complexity(tree, node) - 1.0)
    move = 0
    if not is_forced(rules, node):
        only_lower = whole - rules.penalty * (upper_splits + 1)
        only_upper = -rules.penalty * (lower_splits + 1)
        if min(only_lower, only_upper) < least:
            move = 2 * node + (only_upper < only_lower)
            least = min(only_lower, only_upper)
    for reverse in range(1 + (rules.scan_reversed and not is_fixed(rules, node))):
        offset = whole * reverse
        regret = split_by_regret(
            problem, tree, node, span, regrets, 1.0 - 2 * reverse, least - offset
        )
        if regret < least - offset:
            move, least = 1 - 2 * reverse, regret + offset
    return move, least
