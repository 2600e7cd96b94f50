"""Every training row in memory, as a code per feature with its target and weight."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from duckopt.errors import DuckoptError
from duckopt.fit.greedy.bins import Bins
from duckopt.fit.greedy.settings import GreedySettings
from duckopt.fit.runner import Runner
from duckopt.fit.settings import FeatureRule, warn_of_levels
from duckopt.model.schema import Feature
from duckopt.predict.arrays.rows import Array
from duckopt.pushdown.aggregation import aggregate, cell_budget
from duckopt.pushdown.cells import CellTable
from duckopt.pushdown.consistency import check_count
from duckopt.pushdown.sums import level_keys
from duckopt.pushdown.training_data import TrainingData
from duckopt.tasks.regression import Regression
from duckopt.tasks.rows import floats, number
from duckopt.tasks.task import Task
from duckopt_udfs.common.binning import mix_in
from duckopt_udfs.common.layout import Floats
from duckopt_udfs.greedy.layout import CodeTable

MAX_ROWS = 2**32 - 2
# The bins of a tree that is to be exact, on a table too large for that.
FINE_BINS = 16_383
_SAMPLE_PER_BIN, _LEAST_SAMPLE = 16, 30_000
# On fewer values than this, handing work to threads takes longer than doing it.
WORTH_THREADS = 200_000


@dataclass(frozen=True)
class CodedRows:
    """The rows, in an order that depends only on their values. One mapper per usable feature."""

    features: tuple[Feature, ...]
    mappers: Sequence[Bins]
    codes: Array  # (mapper, row)
    # The number, or the position of the class.
    targets: Floats
    # None if all are 1.
    weights: Floats | None
    # How many of the table's rows each stands for. Empty if all are 1.
    counts: Floats = field(default_factory=lambda: np.zeros(0))

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def n_rows(self) -> int:
        """How many of the table's rows they stand for."""
        return round(self.counts.sum()) or len(self)

    @cached_property
    def table(self) -> CodeTable:
        """The codes as the kernels read them."""
        narrow, wide, exact = (
            self.codes if self.codes.dtype == kind else np.zeros((0, 0), kind)
            for kind in (np.uint8, np.uint16, np.uint32)
        )
        sides = [mapper.rule.forced_upper for mapper in self.mappers]
        n_codes = np.array([mapper.n_codes for mapper in self.mappers], np.int64)
        return CodeTable(
            narrow,
            wide,
            exact,
            n_free=np.array([mapper.n_free for mapper in self.mappers], np.int64),
            n_codes=n_codes,
            forced=np.array([-1 if side is None else side for side in sides], np.int64),
            offsets=np.r_[0, np.cumsum(n_codes)],
            positions=np.concatenate(
                [np.zeros(0), *(mapper.positions() for mapper in self.mappers)]
            ),
        )

    def weights_or_ones(self) -> Floats:
        """A weight per row."""
        return np.ones(len(self)) if self.weights is None else self.weights

    def take(self, order: Array) -> "CodedRows":
        """The rows in another order."""
        weights = None if self.weights is None else self.weights[order]
        codes = self.codes.take(order, axis=1)
        return replace(self, codes=codes, targets=self.targets[order], weights=weights)


def read_rows(
    training: TrainingData, task: Task, settings: GreedySettings, runner: Runner
) -> CodedRows:
    """Choose bins from the cells, then stream every row through them.

    Without `max_bins`, each value has its own code if the table is within the cell budget.
    """
    if training.rows.n_rows > MAX_ROWS:
        raise DuckoptError(
            f"This learner holds every row in memory, and takes {MAX_ROWS:,} at most."
        )
    runner.stage("Reading")
    budget, max_bins = cell_budget(training, task), settings.max_bins
    wanted = budget if max_bins is None else max(_LEAST_SAMPLE, _SAMPLE_PER_BIN * max_bins)
    cells = aggregate(training, task, min(wanted, budget))
    limit = max_bins or (FINE_BINS if cells.is_sampled else None)
    features, mappers = _mappers(cells, settings, limit)
    rows = CodedRows(features, mappers, *_stream(training, task, mappers, runner))
    hashes = np.zeros(len(rows), np.uint64)
    for column in (*rows.codes, rows.targets.view(np.uint64)):
        mix_in(column, hashes)
    if rows.weights is not None:
        mix_in(rows.weights.view(np.uint64), hashes)
    return rows.take(np.argsort(hashes))


def code_cells(cells: CellTable, task: Task, settings: GreedySettings) -> CodedRows:
    """The cells in the place of the rows. A numeric target is each one's mean."""
    features, mappers = _mappers(cells, settings, settings.max_bins)
    codes = _new_codes(mappers, len(cells))
    for own, mapper in zip(codes, mappers, strict=True):
        ranks = cells.ranks[mapper.index].astype(np.int64)
        values = pa.array(cells.distinct[mapper.index])
        own[:] = mapper.encode(values.take(pa.array(ranks - 1, mask=ranks == 0)))
    targets = (
        cells.slots[0] * 1.0
        if task.heads[0].labels
        else cast(Regression, task).means(cells.values.T)
    )
    return CodedRows(features, mappers, codes, targets, cells.weights.copy(), cells.counts.copy())


def _mappers(
    cells: CellTable, settings: GreedySettings, max_bins: int | None
) -> tuple[tuple[Feature, ...], list[Bins]]:
    """The features, and the bins of those that can be split. Without a limit, a bin per value."""
    limit, rules = max_bins or len(cells), settings.rules
    mappers = [
        Bins(cells, index, rule, limit) for index, rule in enumerate(rules) if rule.can_split
    ]
    features = tuple(map(FeatureRule.applied_to, rules, cells.features))
    warn_of_levels(features, rules)
    return features, [mapper for mapper in mappers if mapper.n_codes > 1]


def _new_codes(mappers: Sequence[Bins], n_rows: int) -> Array:
    kind = np.min_scalar_type(max((mapper.n_codes for mapper in mappers), default=1) - 1)
    return np.empty((len(mappers), n_rows), kind)


def _stream(
    training: TrainingData, task: Task, mappers: Sequence[Bins], runner: Runner
) -> tuple[Array, Floats, Floats | None]:
    """The codes, targets and weights of all rows, in the order in which they arrive."""
    rows, labels = training.rows, task.statistics[0].levels
    columns = {
        f"x{place}": training.columns.column(mapper.index) for place, mapper in enumerate(mappers)
    }
    columns["y"] = number(rows.targets["y"][0]) if labels is None else level_keys(task)["key0"]
    if rows.weight is not None:
        columns["weight"] = rows.weight
    codes, targets = _new_codes(mappers, rows.n_rows), np.empty(rows.n_rows)
    weights = None if rows.weight is None else np.empty(rows.n_rows)

    def encode(batch: pa.RecordBatch, span: slice, place: int) -> None:
        codes[place, span] = mappers[place].encode(batch.column(place))

    stop = 0
    for batch in training.source.batches(rows.table.select(**columns), rows.n_rows):
        span = slice(stop, stop := stop + len(batch))
        if stop > rows.n_rows:
            continue
        each = runner.map if len(batch) * len(mappers) >= WORTH_THREADS else map
        list(each(partial(encode, batch, span), range(len(mappers))))
        target = batch["y"]
        if labels is not None:
            target = pc.index_in(target, labels.cast(target.type))
        # Adding zero row_sides -0.0 into 0.0.
        targets[span] = floats(pa.chunked_array([target])) + 0.0
        if weights is not None:
            weights[span] = batch["weight"].to_numpy()
    # A class that is new since the labels were listed also shows that the rows have changed.
    check_count(stop - np.isnan(targets[:stop]).sum(), rows.n_rows)
    return codes, targets, weights
