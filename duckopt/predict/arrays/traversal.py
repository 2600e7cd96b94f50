"""A model's trees as flat arrays, which many rows traverse together.

Every test has one form, so a step needs no branch:

    departs = (sign * value >= bound) ^ table[offset + level]

NaN never passes the comparison, and `table` inverts the answer for a subset's levels or a
threshold's special codes. A leaf is its own child. All trees share one numbering of nodes.
"""

import math
import os
import sys
from collections.abc import Callable, Sequence
from itertools import repeat

import numpy as np

from duckopt.model.model import Model
from duckopt.model.schema import Level
from duckopt.model.splits import Hyperplane, MissingOnly, Split, Subset, Threshold, surrogates_of
from duckopt.predict.arrays.linear_forms import LinearForms, split_terms
from duckopt.predict.arrays.rows import Array, ArrayRows

# From this many rows and steps on, compiled code repays the time that it takes to load.
COMPILED_ROWS, COMPILED_STEPS = 20_000, 1_000_000
_LOADING_STEPS = 50_000_000
# Once it is loaded, far fewer do.
_KERNEL, _LOADED_STEPS = "duckopt_udfs.predictor", 20_000
# Rows times trees in one block, which stays in the processor's cache.
_BLOCK, _MIN_ROWS, _MAX_ROWS = 2**16, 1024, 2**14
_STEPS_PER_THREAD = 1_000_000
_NEVER = (0, 1.0, math.nan, 0, 0)


def thread_count(n_jobs: int | None) -> int:
    """The threads that `n_jobs` stands for. None and -1 are all cores, and -2 all but one."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    wanted = n_jobs or -1
    return max(1, wanted if wanted > 0 else cores + 1 + wanted)


def can_flatten(split: Split) -> bool:
    """Whether a split's test has that form. A double cannot tell larger integers apart."""
    if isinstance(split, Hyperplane):
        return all(term.level is None for term in split.inputs)
    if surrogates_of(split):
        return False
    return not (
        isinstance(split, Threshold) and type(split.value) is int and abs(split.value) >= 2**53
    )


def _children(model: Model, roots: Sequence[int]) -> Array:
    """Per node, the child in the default direction, and then the other."""
    children: list[int] = []
    for root, tree in zip(roots, model.trees, strict=True):
        for own, node in enumerate(tree.nodes, root):
            if node.split is None:
                children += own, own
            elif node.split.missing_upper:
                children += root + node.upper, own + 1
            else:
                children += own + 1, root + node.upper
    return np.array(children, np.uint32)


class FlatTrees:
    """The arrays of a model whose splits can all be flattened."""

    def __init__(self, model: Model) -> None:
        self._features, self.n_columns = model.features, len(model.features)
        self._numeric: set[int] = set()
        # By feature that has a table: its column among the levels, and each level's code from 1.
        self._coded: dict[int, tuple[int, dict[Level, int]]] = {}
        self._table = [np.zeros(1, bool)]
        self._size = 1
        splits = [node.split for tree in model.trees for node in tree.nodes]
        known: dict[Split | None, tuple[int, float, float, int, int]] = {
            split: self._test(split) for split in dict.fromkeys(splits) if split is not None
        }
        columns, self.signs, self.bounds, coded, offsets = np.array(
            [known.get(split, _NEVER) for split in splits], np.float64
        ).T.copy()
        self.columns, self.coded, self.offsets = np.array([columns, coded, offsets], np.uint32)
        self.table = np.concatenate(self._table)
        has_planes = any(isinstance(split, Hyperplane) for split in known)
        self._forms = LinearForms(list(map(split_terms, splits))) if has_planes else None
        sizes = [len(tree.nodes) for tree in model.trees]
        self.roots = np.cumsum([0, *sizes[:-1]]).astype(np.uint32)
        self.depths = np.array([tree.depth() for tree in model.trees])
        self.children = _children(model, self.roots.tolist())
        # NumPy is quickest with its own type of index, and with each node at twice its number.
        signed = self.columns + self.n_columns * (self.signs < 0)
        doubled = (signed, self.bounds, self.coded.astype(np.intp), self.offsets.astype(np.intp))
        self._doubled = [np.repeat(one, 2) for one in doubled]
        self._next, self._firsts = 2 * self.children.astype(np.intp), 2 * self.roots.astype(np.intp)
        self._depth, self._n_steps = int(self.depths.max()), int(self.depths.sum())

    def _test(self, split: Split) -> tuple[int, float, float, int, int]:
        """A split's column, sign and bound, and the column and offset for its table."""
        listed: Sequence[Level]
        if isinstance(split, Subset):
            sign, bound, listed = 1.0, math.nan, split.levels
        elif isinstance(split, MissingOnly):
            sign, bound, listed = 1.0, -math.inf, split.codes
        else:
            above = math.nextafter(split.value, math.inf)
            sign, bound = (-1.0, -split.value) if split.missing_upper else (1.0, above)
            if isinstance(split, Hyperplane):
                self._numeric.update(term.feature for term in split.inputs)
                return 0, sign, bound, 0, 0
            listed = split.exceptions
        column = 0 if isinstance(split, Subset) else split.feature
        if not isinstance(split, Subset):
            self._numeric.add(column)
        if not listed:
            return column, sign, bound, 0, 0
        if split.feature not in self._coded:
            levels = self._features[split.feature].levels
            codes = {level: code for code, level in enumerate(levels, 1)}
            self._coded[split.feature] = len(self._coded) + 1, codes
        place, codes = self._coded[split.feature]
        flips = np.zeros(len(self._features[split.feature].levels) + 1, bool)
        flips[[codes[level] for level in listed]] = True
        self._table.append(flips)
        self._size += len(flips)
        return column, sign, bound, place, self._size - len(flips)

    def _inputs(self, rows: ArrayRows) -> tuple[Array, Array]:
        """(row, feature) numbers, and (row, column) codes of levels, whose column 0 is all 0."""
        values = rows.numbers(self._numeric, self.n_columns)
        levels = np.zeros((rows.n_rows, len(self._coded) + 1 if self._coded else 0), np.uint32)
        for feature, (place, codes) in self._coded.items():
            row_codes = map(codes.get, rows.column(feature).tolist(), repeat(0))
            levels[:, place] = np.fromiter(row_codes, np.uint32, rows.n_rows)
        return values, levels

    def accepts(self, rows: ArrayRows) -> bool:
        """Hyperplanes need the kernel, which only many rows are worth loading."""
        return self._forms is None or self._is_large(rows)

    def _is_large(self, rows: ArrayRows) -> bool:
        n_steps = rows.n_rows * self._n_steps
        if _KERNEL in sys.modules and self._forms is None:
            return n_steps >= _LOADED_STEPS and rows.n_rows > 1
        return n_steps >= (COMPILED_STEPS if rows.n_rows >= COMPILED_ROWS else _LOADING_STEPS)

    def map_leaves(
        self, rows: ArrayRows, read: Callable[[Array, slice], Array] = lambda leaves, _: leaves
    ) -> Array:
        """What `read` makes of the (tree, row) leaves of each block of the rows, side by side."""
        values, levels = self._inputs(rows)
        n_steps, is_large = rows.n_rows * self._n_steps, self._is_large(rows)
        find = self._through_planes if self._forms else self._compiled
        find = find if is_large else self._by_level
        # Enough rows pass through a large tree to repay bringing it into the cache.
        least = max(_MIN_ROWS, len(self.signs) // len(self.roots) // 4) if is_large else 1
        size = min(max(_BLOCK // len(self.roots), least), _MAX_ROWS)

        def work(start: int) -> Array:
            block = slice(start, start + size)
            return read(find(values[block], levels[block]), block)

        starts = range(0, max(rows.n_rows, 1), size)
        n_threads = min(thread_count(rows.n_jobs), n_steps // _STEPS_PER_THREAD) if is_large else 1
        if n_threads <= 1:
            return np.concatenate(list(map(work, starts)), axis=1)
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(n_threads) as pool:
            return np.concatenate(list(pool.map(work, starts)), axis=1)

    def leaves_of_one(self, rows: ArrayRows) -> Array:
        """The leaf of a single row in each tree."""
        values, levels = self._inputs(rows)
        return self._descend(np.concatenate([values[0], -values[0]]), levels[0], self._firsts)

    def _by_level(self, values: Array, levels: Array) -> Array:
        nodes = np.repeat(self._firsts[:, None], len(values), axis=1)
        signed, rows = np.concatenate([values, -values], axis=1), np.arange(len(values))
        starts = rows * signed.shape[1], rows * levels.shape[1]
        return self._descend(signed.ravel(), levels.ravel(), nodes, starts)

    def _descend(
        self, values: Array, levels: Array, nodes: Array, starts: tuple[Array, Array] | None = None
    ) -> Array:
        """`starts` are where each row's values and levels start, if there are several rows."""
        columns, bounds, coded, offsets = self._doubled
        values, following = values.astype(np.float64, copy=False), self._next
        for _ in range(self._depth):
            places = columns[nodes] if starts is None else columns[nodes] + starts[0]
            departs = values[places] >= bounds[nodes]
            if self._coded:
                places = coded[nodes] if starts is None else coded[nodes] + starts[1]
                departs ^= self.table[offsets[nodes] + levels[places]]
            nodes = following[nodes + departs]
        return nodes >> 1

    def _through_planes(self, values: Array, levels: Array) -> Array:
        assert self._forms is not None
        leaves = np.repeat(self.roots[:, None], len(values), axis=1)
        for nodes, depth in zip(leaves, self.depths, strict=True):
            for _ in range(depth):
                signed = self._forms.compute(values, nodes) * self.signs.take(nodes)
                departs = signed >= self.bounds.take(nodes)
                if self._coded:
                    own = levels[np.arange(len(nodes)), self.coded[nodes]]
                    departs ^= self.table[self.offsets[nodes] + own]
                nodes[:] = self.children.take(2 * nodes + departs)
        return leaves

    def _compiled(self, values: Array, levels: Array) -> Array:
        from duckopt_udfs.predictor import walk

        leaves = np.empty((len(self.roots), len(values)), np.uint32)
        tests = self.columns, self.signs, self.bounds, self.children
        flips = self.coded, self.offsets, self.table
        walk(tests, flips, (self.roots, self.depths), (values, levels), leaves)
        return leaves
