"""Histograms of all rows: a task's sums by leaf of a tree, feature and bin, in one pass.

Postgres and Spark bin and group the rows in SQL. From DuckDB the rows are read once, as codes, and
a kernel sums them on each pass. Both round every value to a binary grid on which sums are exact.
So neither threads nor row order change a digit, and a sibling's histogram follows by subtraction.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import ibis
import numpy as np
import pyarrow as pa

from duckopt.model.splits import Split
from duckopt.model.tree import Node, Tree, assemble
from duckopt.predict.arrays.rows import Array
from duckopt.predict.formulas import Vector
from duckopt.predict.sql.cases import case_expression
from duckopt.pushdown.binned_rows import (
    BinnedRows,
    Binning,
    Grouping,
    Histograms,
    Layout,
    code_type,
    read_codes,
)
from duckopt.pushdown.cells import CellTable
from duckopt.pushdown.consistency import disagreement
from duckopt.pushdown.row_store import RowStore, Threads
from duckopt.pushdown.training_data import TrainingData
from duckopt.sqlgen.dialects import builtin
from duckopt.sqlgen.expressions import aggregate, cases, extend, project, switch
from duckopt.sqlgen.literals import double, integer, literal
from duckopt.tasks.rows import floats, label_positions
from duckopt.tasks.task import Statistic, Task
from duckopt_udfs.common.layout import Floats, Indices

__all__ = ["Grouping", "HistogramSource", "Histograms", "grid_step", "open_histograms"]

# Larger codes and statistics go to disk.
_MEMORY_BYTES = 2**27
# The sample's estimate of a total may fall short by this factor before sums stop being exact.
_MARGIN = 8
# The first bin of a histogram that is not wanted: no code brings it up to 0.
_UNWANTED = -(2**30)


def grid_step(total: float) -> float:
    """The finest power of two whose multiples add up exactly, if their sizes sum to `total`."""
    return 2.0 ** (math.frexp(max(total, 1e-200))[1] - 52)


def open_histograms(
    training: TrainingData,
    task: Task,
    cells: CellTable,
    mappers: Sequence[Binning],
    threads: Threads,
) -> "HistogramSource":
    """A source of histograms on the bins of `mappers`. It reads nothing until it is asked."""
    kind = _InEngine if training.source.relate is None else _InKernel
    return kind(training, task, cells, mappers, threads)


class HistogramSource(ABC):
    """Each bin holds the task's searched sums, then the weight and the count."""

    def __init__(
        self,
        training: TrainingData,
        task: Task,
        cells: CellTable,
        mappers: Sequence[Binning],
        threads: Threads,
    ) -> None:
        self._training, self._mappers, self._threads = training, mappers, threads
        self._n_sums = len(task.searched) + 2
        # Those that are summed, with the first of their sums and their value. None adds 1.
        self._statistics: list[tuple[Statistic, int, Vector | None]] = []
        # Sums that follow from the others: a position, and the positions that add up to it.
        self._derived: list[tuple[int, slice]] = []
        # By whether it is weighted: the sums of a statistic that only counts rows.
        plain: dict[bool, slice] = {}
        weight, start = training.rows.weight, 0
        for index, one in enumerate(task.all_statistics):
            if not one.is_searched and index < len(task.statistics):
                continue
            own, is_weighted = slice(start, start := start + one.width), one.is_weighted
            is_weighted = is_weighted and weight is not None
            if one.value is None and one.key is None and is_weighted in plain:
                self._derived.append((own.start, plain[is_weighted]))
                continue
            value = one.value
            if value is None:
                plain[is_weighted] = own
            if is_weighted:
                value = weight if value is None else weight * value
            if value is not None:
                value = _on_grid(value, np.abs(cells.values[index]).sum(), one.value is None)
            self._statistics.append((one, own.start, value))

    def sum(self, groupings: Sequence[Grouping]) -> list[Histograms]:
        """Each grouping's histograms, from one pass over all rows."""
        layout = Layout(groupings, self._mappers)
        sums = self._sum(groupings, layout) if layout.n_bins else np.zeros((0, self._n_sums))
        for position, parts in self._derived:
            sums[:, position] = sums[:, parts].sum(axis=1)
        return layout.views(sums)

    @abstractmethod
    def _sum(self, groupings: Sequence[Grouping], layout: Layout) -> Floats:
        """(bin, sum), without the derived sums."""

    def _columns(self) -> dict[str, Vector]:
        """The statistics' keys and values."""
        columns: dict[str, Vector] = {}
        for index, (statistic, _, value) in enumerate(self._statistics):
            columns |= {f"key{index}": statistic.key, f"value{index}": value}
        return {name: one for name, one in columns.items() if one is not None}

    def _slots(self, index: int, result: Any) -> Any:
        """The sum that a statistic adds to, in each row of a result."""
        statistic, start, _ = self._statistics[index]
        if statistic.levels is None:
            return start
        keys = result[f"key{index}"]
        places = label_positions(keys, statistic.levels)
        if places.null_count:
            raise disagreement("a label appeared that an earlier pass did not see")
        return start + places.to_numpy()


def _on_grid(value: Vector, total: float, is_weight: bool) -> Vector:
    """Round by adding a number whose last digit is the step. A positive weight stays positive."""
    step = grid_step(_MARGIN * total)
    shift = double(1.5 * 2.0**52 * step)
    rounded = (value.cast("float64") + shift) - shift
    if is_weight:
        return cases([((value > double(0)) & (value < double(step)), double(step))], rounded)
    return rounded


class _InKernel(HistogramSource):
    """A split that no feature's code decides, such as a hyperplane, is read as a column."""

    _rows: BinnedRows | None = None
    _listed: tuple[Split, ...] = ()

    def _sum(self, groupings: Sequence[Grouping], layout: Layout) -> Floats:
        known = self._rows or BinnedRows(np.zeros((0, 0)), self._mappers, RowStore(0))
        splits = dict.fromkeys(split for one in groupings for _, split in one.splits())
        new = [split for split in splits if known.locate(split) is None]
        if new or self._rows is None:
            self._listed = (*(split for split in self._listed if split in splits), *new)
            # The old codes are freed before the new ones are read.
            del known
            self._rows = None
            self._rows = self._read()
        return self._rows.sum(groupings, layout, self._entries, self._n_sums, self._threads)

    def _read(self) -> BinnedRows:
        self._stored: dict[str, Array] = {}
        columns, kind, n_rows = (
            self._columns(),
            code_type(self._mappers),
            self._training.rows.n_rows,
        )
        kinds = {name: np.uint16 if name.startswith("key") else np.float64 for name in columns}
        width = len(self._mappers) + len(self._listed)
        row_bytes = sum(np.dtype(one).itemsize for one in [*[kind] * width, *kinds.values()])
        store = RowStore(n_rows, n_rows * row_bytes > _MEMORY_BYTES)
        codes = store.zeros(kind, width)
        self._stored = {name: store.zeros(one) for name, one in kinds.items()}
        for place, split in enumerate(self._listed, len(self._mappers)):
            stump = Tree((Node(split, 2), Node(), Node()))
            side = case_expression(self._training.columns, stump, lambda leaf: leaf - 1, integer)
            columns[f"side{place}"] = side
        batches = read_codes(self._training, self._mappers, columns, codes, store, self._threads)
        for span, batch in batches:
            for place in range(len(self._mappers), width):
                codes[place, span] = batch[f"side{place}"].to_numpy()
            for index in range(len(self._statistics)):
                if (name := f"key{index}") in kinds:
                    self._stored[name][span] = self._slots(index, batch)
                if (name := f"value{index}") in kinds:
                    self._stored[name][span] = floats(pa.chunked_array([batch[name]]))
        return BinnedRows(codes, self._mappers, store, self._listed)

    def _entries(self, block: slice) -> tuple[Indices, Array, Floats]:
        shape = len(self._statistics), block.stop - block.start
        slots, values = np.empty(shape, np.uint16), np.empty(shape)
        for index, (_, start, _) in enumerate(self._statistics):
            keys, own = self._stored.get(f"key{index}"), self._stored.get(f"value{index}")
            slots[index] = start if keys is None else keys[block]
            values[index] = 1.0 if own is None else own[block]
        return np.arange(shape[1], dtype=np.uint32), slots, values


class _InEngine(HistogramSource):
    """Each row is unnested to its groups, and then to its bin in each of their histograms.

    GROUPING SETS could not leave features out by group, and Spark takes only 64 of them.
    """

    def _sum(self, groupings: Sequence[Grouping], layout: Layout) -> Floats:
        groups = [(i, leaf) for i, one in enumerate(groupings) for leaf in one.features]
        numbers = {group: number for number, group in enumerate(groups)}
        places = sorted({place for starts in layout.starts for _, place in starts})
        leaves = [self._group(one, index, numbers) for index, one in enumerate(groupings)]
        starts = np.array(
            [
                [layout.starts[i].get((leaf, place), _UNWANTED) for place in places]
                for i, leaf in groups
            ]
        )
        is_postgres = self._training.source.dialect.name == "postgres"
        unnest = self._bin_then_unnest if is_postgres else self._unnest_then_bin
        table = unnest([self._mappers[place] for place in places], leaves, starts)
        carried = self._columns()
        keys = {name: table[name] for name in ("bin", *carried) if not name.startswith("value")}
        metrics = {
            f"sum{index}": table.count() if value is None else table[f"value{index}"].sum()
            for index, (_, _, value) in enumerate(self._statistics)
        }
        result = self._training.rows.fetch(aggregate(table, keys, metrics))
        sums, rows = np.zeros((layout.n_bins, self._n_sums)), result["bin"].to_numpy()
        for index in range(len(self._statistics)):
            np.add.at(sums, (rows, self._slots(index, result)), floats(result[f"sum{index}"]))
        return sums

    def _group(self, grouping: Grouping, index: int, numbers: dict[tuple[int, int], int]) -> Vector:
        """The number of a row's leaf among the wanted ones, or -1."""
        order: list[int] = []

        def visit(node: int) -> tuple[Node, Any]:
            order.append(numbers.get((index, node), -1))
            return grouping.tree.nodes[node], grouping.children(node)

        tree = Tree(assemble(0, visit))
        return case_expression(self._training.columns, tree, order.__getitem__, integer)

    def _members(self, leaves: list[Vector], columns: dict[str, Vector]) -> Vector:
        """The statistics and some columns, once for each group of a row, which is its `member`."""
        columns = self._columns() | columns
        # A row in no group is dropped before it is binned, where that is cheap.
        is_needed = leaves[0] >= 0 if len(leaves) == 1 else None
        table = project(
            self._training.rows.table, columns | {"groups": ibis.array(leaves)}, is_needed
        )
        table = table.select(*columns, member=table["groups"].unnest())
        return table.filter(table["member"] >= 0)

    def _ordered(self, mapper: Binning) -> tuple[Vector, Array]:
        """A feature and its edges, as numbers. Text has no edges."""
        columns = self._training.columns
        if (column := columns.column(mapper.index)).type().is_temporal():
            return columns.time_count(mapper.index), mapper.edges.astype(np.float64)
        is_numeric = columns.features[mapper.index].scale == "numeric"
        return column, mapper.edges if is_numeric else np.zeros(0)

    def _code(self, mapper: Binning, interval: Vector) -> Vector:
        """A feature's code, given that of its interval."""
        (missing, listed), columns = mapper.listed_codes(), self._training.columns
        if columns.features[mapper.index].scale != "numeric":
            interval = integer(missing)
        pairs = [(literal(value), integer(code)) for value, code in listed.items()]
        present = switch(columns.column(mapper.index), pairs, interval) if pairs else interval
        return cases([(columns.is_missing(mapper.index), integer(missing))], present)

    def _bin_then_unnest(
        self, mappers: list[Binning], leaves: list[Vector], starts: Array
    ) -> Vector:
        """For Postgres. `starts` is (group, mapper)."""
        codes = {}
        for index, mapper in enumerate(mappers):
            (value, edges), interval = self._ordered(mapper), integer(mapper.first)
            if len(edges):
                # It counts the bounds that a value reaches, so each is the next after an edge.
                bounds = np.nextafter(edges, np.inf) if edges.dtype.kind == "f" else edges + 1
                count = builtin(
                    "width_bucket", (str(edges.dtype), f"array<{edges.dtype}>"), "int32"
                )
                interval += count(value.cast(str(edges.dtype)), _array(bounds))
            codes[f"code{index}"] = self._code(mapper, interval)
        table = self._members(leaves, codes)
        pairs = zip(starts.T, codes, strict=True)
        bins = [_array(own)[table["member"]] + table[name] for own, name in pairs]
        table = table.select(*self._columns(), bin=ibis.array(bins).unnest())
        return table.filter(table["bin"] >= 0)

    def _unnest_then_bin(
        self, mappers: list[Binning], leaves: list[Vector], starts: Array
    ) -> Vector:
        """For Spark, which has no search in an array: a projection per step of a binary search.

        After the unnesting they compile to one short loop for all features. Before it, the method
        would be too long for Java to compile. No filter may follow them: Spark would push it down,
        and write each step twice into the next.
        """
        values, edges, firsts, missing = zip(*map(self._searchable, mappers), strict=True)
        named = {f"x{index}": value for index, value in enumerate(values)}
        table = self._members(leaves, named)
        table = table.unnest(ibis.array([table[name] for name in named]).name("x"), offset="line")
        line, x, kept = table["line"], table["x"], list(self._columns())
        is_missing = x.isnull() | x.isnan()
        start = _item(starts.ravel(), table["member"] * len(mappers) + line)
        start += cases([(is_missing, _item(missing, line))], _item(firsts, line))
        x = cases([(is_missing, double(-math.inf))], x)
        table = extend(table, [*kept, "line"], {"start": start, "x": x})
        table, depth = table.filter(table["start"] >= 0), max(map(len, edges)).bit_length()
        padded = np.concatenate([np.r_[own, np.full(2**depth - len(own), np.inf)] for own in edges])
        # `line` gains a binary digit in each step, and so numbers that step's edges.
        for level in reversed(range(depth)):
            edge = _item(padded[2**level - 1 :: 2 ** (level + 1)], table["line"])
            line = table["line"] * 2 + (table["x"] > edge).cast("int32")
            table = extend(table, [*kept, "start", "x"], {"line": line})
        return extend(table, kept, {"bin": table["start"] + (table["line"] & (2**depth - 1))})

    def _searchable(self, mapper: Binning) -> tuple[Vector, Array, int, int]:
        """A double, its edges, the code of its first interval, and that of a missing value."""
        (value, edges), (missing, listed) = self._ordered(mapper), mapper.listed_codes()
        is_exact = edges.dtype.kind == "f" or np.abs(edges * 1.0).max(initial=0) < 2**53
        if len(edges) and is_exact and not listed:
            return value.cast("float64"), edges, mapper.first, missing
        # Levels, special codes and huge integers get their code at once, which is then searched.
        tests = [value <= literal(edge) for edge in edges.tolist()]
        codes = [integer(mapper.first + index) for index in range(len(edges) + 1)]
        code = self._code(mapper, cases(list(zip(tests, codes, strict=False)), codes[-1]))
        return code.cast("float64"), np.arange(mapper.n_codes - 1), 0, missing


def _item(values: Any, position: Vector) -> Vector:
    """An item of a constant array in Spark."""
    array = _array(np.asarray(values))
    item = builtin("get", (str(array.type()), "int32"), str(array.type().value_type))
    return item(array, position.cast("int32"))


def _array(values: Array) -> Vector:
    """A constant array, as one string: a literal per item takes far longer to compile and parse."""
    text = ibis.literal(",".join(map(repr, values.tolist())))
    return text.split(",").cast(f"array<{values.dtype}>")
