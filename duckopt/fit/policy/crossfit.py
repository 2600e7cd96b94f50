"""Predicting each row's outcomes and propensities from models that were fitted without it."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from duckopt.errors import DuckoptError
from duckopt.fit.runner import Runner
from duckopt.model.heads import TreatmentHead, label_text
from duckopt.predict.arrays.rows import to_array
from duckopt.predict.sql.columns import TableRows
from duckopt.predict.sql.compiler import label_index
from duckopt.pushdown.hashing import digest
from duckopt.tasks.rows import Expression, Rows, Target, number
from duckopt_udfs.common.layout import Floats, Ints

# Gives the estimator to copy, for a number of training rows.
Factory = Callable[[int], Any]
# Rarer levels share one column.
_ENCODED_LEVELS = 100


class Observed(NamedTuple):
    """Rows in memory: the features in Arrow, and the rest in NumPy."""

    features: Any
    # Positions among `head.labels`.
    treatments: Any
    outcomes: Any
    weights: Any
    head: TreatmentHead
    # A hash of each row's group, if there are groups.
    groups: Any


def observe(
    rows: Rows, outcome: Target, columns: TableRows, head: TreatmentHead, **more: Expression
) -> tuple[Observed, Any]:
    """Read what estimating rewards needs. Also gives an Arrow table of `more` for the same rows."""
    [treatment] = rows.targets["treatments"]
    # This refuses text and infinity.
    rows.scale(outcome)
    features = {f"x{index}": columns.column(index) for index in range(len(columns.features))}
    own = {
        "treatment": label_index(head, treatment.column, columns.dialect),
        "outcome": number(outcome),
    }
    own |= {} if rows.weight is None else {"weight": rows.weight}
    own |= {} if rows.group is None else {"grouped": digest([rows.group], columns.dialect)}
    query = rows.table.select(**features, **own, **more)
    table = pa.Table.from_batches(rows.batches(query, rows.n_rows))
    observed = Observed(
        table.select(list(features)).rename_columns([one.name for one in columns.features]),
        table["treatment"].to_numpy().astype(int),
        table["outcome"].to_numpy(),
        None if rows.weight is None else table["weight"].to_numpy(),
        head,
        None if rows.group is None else table["grouped"].to_numpy(),
    )
    return observed, table.select(list(more))


class CrossFit:
    """Rows are sorted by value before they get their folds, so their order changes nothing."""

    def __init__(
        self, observed: Observed, n_folds: int, seed: int, encodes: bool, runner: Runner
    ) -> None:
        self._runner = runner
        # Under a time limit, each model gets an equal share of the time that is left.
        self._n_models_left = n_folds * (len(observed.head.labels) + 1)
        self._observed, self._encodes = observed, encodes
        self._size = len(observed.head.labels)
        counts = np.bincount(observed.treatments, minlength=self._size)
        if counts.min() < 2:
            name = label_text(observed.head.labels[counts.argmin()])
            seen = "seen in only one row" if counts.min() else "never seen in these rows"
            raise DuckoptError(
                f"The treatment {name!r} was {seen}, so its rewards cannot be estimated."
            )
        weights = [] if observed.weights is None else [observed.weights]
        columns = [observed.outcomes, *weights, *observed.features.columns]
        table = pa.table(columns, [str(index) for index in range(len(columns))])
        order = pc.sort_indices(table, [(name, "ascending") for name in table.column_names])
        order = np.random.default_rng(seed).permutation(order.to_numpy().astype(np.int64))
        order = order[np.argsort(observed.treatments[order], kind="stable")]
        places = np.arange(len(order)) % n_folds
        if observed.groups is not None:
            groups = np.unique(observed.groups[order], return_inverse=True)[1]
            places = np.random.default_rng(seed).permutation(groups.max() + 1)[groups] % n_folds
        # Each fold's rows to fit on, and its rows to predict.
        self._folds = [(order[places != one], order[places == one]) for one in np.unique(places)]
        for fitted, _ in self._folds:
            if len(lacking := np.setdiff1d(range(self._size), observed.treatments[fitted])):
                raise DuckoptError(
                    f"The treatment {label_text(observed.head.labels[lacking[0]])!r} was given in "
                    "too few groups for its rewards to be estimated from other groups."
                )

    def outcomes(self, factory: Factory) -> Floats:
        """(row, treatment): the expected outcome, from a model of that treatment's rows."""
        observed = self._observed
        predicted = np.empty((len(observed.outcomes), self._size))
        for fitted, held in self._folds:
            for treatment in range(self._size):
                own = fitted[observed.treatments[fitted] == treatment]
                if np.ptp(observed.outcomes[own]) == 0:
                    predicted[held, treatment] = observed.outcomes[own[0]]
                    continue
                model = self._fit(factory(len(own)), own, observed.outcomes)
                rows = self._features(model, held)
                predicted[held, treatment] = (
                    model.predict_proba(rows) @ np.asarray(model.classes_, float)
                    if hasattr(model, "predict_proba")
                    else np.ravel(model.predict(rows))
                )
        return predicted

    def propensities(self, factory: Factory) -> Floats:
        """(row, treatment): the chance of being given it."""
        predicted = np.empty((len(self._observed.outcomes), self._size))
        for fitted, held in self._folds:
            model = self._fit(factory(len(fitted)), fitted, self._observed.treatments)
            predicted[held] = model.predict_proba(self._features(model, held))
        return predicted

    def _fit(self, estimator: Any, picks: Ints, target: Any) -> Any:
        weights = self._observed.weights
        options = {} if weights is None else {"sample_weight": weights[picks]}
        rows = self._features(estimator, picks)
        if _is_own(estimator):
            options["features"] = rows.column_names
            limits = {}
            if self._runner.has_time_limit:
                share = self._runner.seconds_left() / self._n_models_left
                limits["time_limit"] = max(min(share, estimator.time_limit or share), 1e-6)
                self._n_models_left -= 1
            fitted = estimator.with_params(**limits).fit(rows, target[picks], **options)
            self._runner.was_cut_short |= fitted.status_ == "time_limit"
            return fitted

        from sklearn.base import clone
        from sklearn.pipeline import Pipeline
        from sklearn.utils.validation import has_fit_parameter

        model = last = clone(estimator)
        prefix = ""
        while isinstance(last, Pipeline):
            name, last = last.steps[-1]
            prefix += f"{name}__"
        if options and not has_fit_parameter(last, "sample_weight") and not hasattr(last, "cv"):
            raise DuckoptError(f"{type(last).__name__} takes no sample_weight.")
        return model.fit(rows, target[picks], **{prefix + key: v for key, v in options.items()})

    def _features(self, estimator: Any, picks: Ints) -> Any:
        if self._encodes and not _is_own(estimator):
            return self._matrix[picks]
        rows = self._observed.features.take(picks)
        return rows if _is_own(estimator) else rows.to_pandas()

    @cached_property
    def _matrix(self) -> Floats:
        return np.column_stack([_encode(column) for column in self._observed.features.columns])


def _is_own(estimator: Any) -> bool:
    """Whether an estimator is one of duckopt's, which read any type of column."""
    return hasattr(estimator, "with_params")


def _encode(column: pa.ChunkedArray) -> Floats:
    """A column per level; or a standardised number, with a second column that marks its gaps."""
    if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
        counted = pa.Table.from_struct_array(pc.value_counts(column))
        ranked = counted.sort_by([("counts", "descending"), ("values", "ascending")])
        levels = ranked["values"].combine_chunks()[:_ENCODED_LEVELS]
        places = pc.index_in(column, levels).fill_null(-1).to_numpy()
        return np.asarray(places[:, None] == np.arange(len(levels)), np.float64)
    values = np.ma.filled(to_array(column).astype(np.float64), np.nan)
    is_present = np.isfinite(values)
    present = np.sort(values[is_present]) if is_present.any() else np.zeros(1)
    scaled = np.where(is_present, (values - present.mean()) / (present.std() or 1), 0)
    return np.column_stack([scaled] if is_present.all() else [scaled, ~is_present])
