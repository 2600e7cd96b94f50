"""Each node's cells, sorted by every feature, partitioned from the root when first needed.

A descent works on the subtree at `top`. Its nodes are partitioned in `work.lists[INNER]` and all
others in `work.lists[OUTER]`, so the cells of `top` stay sorted from one pass to the next.
"""

import numpy as np

from duckopt_udfs._numba.jit import inline, kernel, view
from duckopt_udfs.common.layout import ROOT, Problem, Span
from duckopt_udfs.search.trees import depth_of, partition
from duckopt_udfs.search.workspace import Work

OUTER, INNER = range(2)
_ALL_CELLS, _UNDIVIDED = -1, -1


@inline
def forget_spans(work: Work, use: int, top: int) -> None:
    """Note that splits may have changed, from `top` down."""
    work.middles[use, top] = _UNDIVIDED


@kernel
def _locate(problem: Problem, work: Work, top: int, node: int) -> tuple[int, int, int]:
    """Which lists hold a node's cells, and from where to where."""
    cells, middles = problem.cells, work.middles
    while True:
        use, start, stop = _ALL_CELLS, 0, cells.order.shape[1]
        for shift in range(depth_of(node), 0, -1):
            above = node >> shift
            span = Span(cells.order if use == _ALL_CELLS else work.lists[use], start, stop)
            use = INNER if above == top else max(use, OUTER)
            if middles[use, above] == _UNDIVIDED:
                lists = work.lists[use]
                middles[use, above] = partition(cells, work.tree, above, span, lists, work.spare)
                middles[use, 2 * above] = middles[use, 2 * above + 1] = _UNDIVIDED
            is_upper = node >> (shift - 1) & 1
            start, stop = (middles[use, above], stop) if is_upper else (start, middles[use, above])
        if use != OUTER or middles[OUTER, node] == _UNDIVIDED:
            return use, start, stop
        # The node was partitioned in place before it was pruned, so its cells are out of order.
        forget_spans(work, OUTER, ROOT)


@view
def span_of(problem: Problem, work: Work, top: int, node: int) -> Span:
    """The cells of a node of `work.tree`, during a descent in the subtree at `top`."""
    use, start, stop = _locate(problem, work, top, node)
    return Span(problem.cells.order if use == _ALL_CELLS else work.lists[use], start, stop)


@view
def all_cells(problem: Problem) -> Span:
    """The root's span."""
    return Span(problem.cells.order, np.int64(0), problem.cells.order.shape[1])  # type: ignore[arg-type]
