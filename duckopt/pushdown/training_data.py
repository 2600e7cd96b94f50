"""The first pass: which rows count, and which columns are features."""

import math
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import and_

import ibis

from duckopt.errors import DuckoptError, UnsupportedTypeError
from duckopt.io.inputs import Argument, Inputs, column_named
from duckopt.io.sources import Source
from duckopt.model.limits import MAX_FEATURES, MAX_LEVELS
from duckopt.model.schema import NUMBERS, Feature
from duckopt.predict.sql.columns import TableRows
from duckopt.pushdown.consistency import aggregate_twice
from duckopt.pushdown.hashing import chance
from duckopt.sqlgen.dialects import builtin, exact_text
from duckopt.sqlgen.literals import double
from duckopt.sqlgen.types import Table, feature_type, is_missing
from duckopt.tasks.rows import Expression, Rows, Target, number, power_of_two

# Roles that are no targets: the weight, and the column that assigns rows to validation.
WEIGHT_ROLE, FOLD_ROLE = "sample_weight", "validation"

_IDENTIFIER_ROWS = 100
_NEARLY_ALL = 0.9
_ID_NAME = re.compile(r"(?i:(.*[\W_])?id)|.*[a-z]I[dD]", re.DOTALL)
# Distinct values are counted among about this many rows, so that memory stays bounded.
_COUNTED_ROWS = 500_000


@dataclass(frozen=True)
class TrainingData:
    """A table that is ready to aggregate."""

    source: Source
    rows: Rows
    features: tuple[Feature, ...]
    identifiers: tuple[str, ...] = ()
    has_names: bool = True
    fold: Expression | None = None

    @cached_property
    def columns(self) -> TableRows:
        """The features, as the expressions that scoring reads too."""
        return TableRows(self.rows.table, self.features, self.source.dialect)

    def reweigh(self, factor: Expression) -> "TrainingData":
        """The same rows, with each weight multiplied."""
        weight = self.rows.weight
        weight = factor if weight is None else weight * factor
        return replace(self, rows=replace(self.rows, weight=weight))


def profile(inputs: Inputs, features: Sequence[str] | None) -> TrainingData:
    """Check the rows and choose the features: those named, or else all but the identifiers."""
    source, names = inputs.source, inputs.other_columns()
    namesakes = inputs.same_named_columns()
    if features is None and namesakes:
        # It may be what the series was computed from, and so give the answer away.
        warnings.warn(
            f"Column {namesakes[0]!r} is left out, since a target or weight has its name. "
            "To use it, name it in features.",
            stacklevel=2,
        )
    if features is not None:
        chosen = list(dict.fromkeys(column_named(source, name) for name in features))
        if leak := next((name for name in chosen if name not in names + namesakes), None):
            raise DuckoptError(f"Column {leak!r} cannot be a feature: it is a target or a weight.")
        names = chosen
    if not 0 < len(names) <= MAX_FEATURES:
        raise DuckoptError(f"A fit needs 1 to {MAX_FEATURES:,} features, but has {len(names):,}.")
    described = tuple(_describe(source, name) for name in names)
    rows = usable_rows(inputs, watched=names)
    source.check_text([feature.name for feature in described if feature.type == "text"])
    folds = [rows.table[argument.column] for argument in inputs.roles.get(FOLD_ROLE, ())]
    counts = TrainingData(
        source, rows, described, (), inputs.has_names, folds[0] if folds else None
    )
    identifiers = _find_identifiers(counts, may_leave_out=features is None)
    kept = tuple(feature for feature in described if feature.name not in identifiers)
    return replace(counts, features=kept, identifiers=identifiers)


def usable_rows(inputs: Inputs, watched: Sequence[str] | None = None) -> Rows:
    """The rows that have all their targets and a positive weight.

    With `watched`, refuse a source in which those columns or the targets change between passes.
    """
    source, table = inputs.source, inputs.source.table
    roles = {
        role: one for role, one in inputs.roles.items() if role not in (WEIGHT_ROLE, FOLD_ROLE)
    }
    targets = [argument for arguments in roles.values() for argument in arguments]
    complete = reduce(and_, [~is_missing(table[one.column], source.dialect) for one in targets])
    metrics = {"n_rows": table.count(), "n_complete": table.count(where=complete)}
    weights = inputs.roles.get(WEIGHT_ROLE, ())
    usable = complete
    if weights:
        weight = _weight(table, weights[0])
        usable = complete & (weight > 0)
        metrics |= {
            "n_unweighed": table.count(where=complete & is_missing(weight, source.dialect)),
            "n_usable": table.count(where=usable),
            "least": weight.min(where=complete),
            "sum": weight.sum(where=complete),
        }
    if watched is not None and source.may_vary:
        arguments = [one.column for role in inputs.roles.values() for one in role]
        counts = aggregate_twice(source, metrics, [*watched, *arguments])
    else:
        counts = source.fetch(table.aggregate(**metrics)).to_pylist()[0]
    if not counts["n_rows"]:
        raise DuckoptError("The data is empty: it has no rows.")
    if not counts["n_complete"]:
        listed = ", ".join(repr(one.name) for one in targets)
        raise DuckoptError(f"No row has a value in {listed}: all are NULL or NaN.")
    n_rows = counts.get("n_usable", counts["n_complete"])
    unit = _weight_unit(weights[0].name, counts) if weights else 1.0
    kept = table if n_rows == counts["n_rows"] else table.filter(usable)
    return Rows(
        table=kept,
        fetch=source.fetch,
        batches=source.batches,
        targets={role: tuple(_target(source, kept, one) for one in roles[role]) for role in roles},
        weight=_weight(kept, weights[0]) * double(1 / unit) if weights else None,
        weight_unit=unit,
        n_rows=n_rows,
        n_rows_without_target=counts["n_rows"] - counts["n_complete"],
        shared_labels=source.shared_labels,
    )


def refuse_missing(training: TrainingData, features: Sequence[int]) -> None:
    """Raise if any of these features has a missing value."""
    if not features:
        return
    table = training.rows.table
    counts = {
        f"n{index}": table.count(where=training.columns.is_missing(index)) for index in features
    }
    for index, count in zip(features, training.rows.aggregate(**counts).values(), strict=True):
        if count:
            raise DuckoptError(
                f"Column {training.features[index].name!r} has {count:,} missing values, "
                "and its missingdatamode is 'none'."
            )


def _weight(table: Table, argument: Argument) -> Expression:
    column = table[argument.column]
    if not (column.type().is_numeric() or column.type().is_boolean()):
        raise UnsupportedTypeError(f"The weights in {argument.name!r} must be numbers.")
    return number(Target(argument.name, column))


def _weight_unit(name: str, counts: dict[str, float]) -> float:
    if counts["n_unweighed"]:
        raise DuckoptError(
            f"The weights in {name!r} have {counts['n_unweighed']:,} missing values."
        )
    if counts["least"] < 0:
        raise DuckoptError(f"The weights in {name!r} cannot be negative: counts {counts['least']}.")
    if not math.isfinite(counts["sum"]):
        raise DuckoptError(f"The weights in {name!r} must be finite.")
    if not counts["n_usable"]:
        raise DuckoptError(f"The weights in {name!r} are all zero.")
    return power_of_two(counts["sum"] / counts["n_usable"])


def _target(source: Source, table: Table, argument: Argument) -> Target:
    column = table[argument.column]
    if feature_type(column.type()) == "text":
        if argument.column == argument.name:
            source.check_text([argument.column])
        column = exact_text(column.cast("string"), source.dialect)
    return Target(argument.name, column, argument.is_named)


def _describe(source: Source, name: str) -> Feature:
    dtype = source.table.schema()[name]
    kind = "float" if dtype.is_null() else feature_type(dtype)
    if kind is None:
        raise UnsupportedTypeError(
            f"Column {name!r} has type {dtype}, which cannot be a feature. "
            "Convert it, or name the features to use."
        )
    declared = source.categories.get(name)
    if declared and declared.is_ordered:
        return Feature(name, kind, "ordinal", declared.levels)
    return Feature(
        name, kind, "categoric" if declared or kind in ("text", "boolean") else "numeric"
    )


def _find_identifiers(training: TrainingData, may_leave_out: bool) -> tuple[str, ...]:
    """Name the columns that identify rows, and refuse others that have too many levels."""
    n_rows = training.rows.n_rows
    metrics: dict[str, Expression] = {}
    share = min(1.0, _COUNTED_ROWS / n_rows)
    suspects = [
        index
        for index, feature in enumerate(training.features)
        if feature.type == "text"
        or (feature.type in NUMBERS and _ID_NAME.fullmatch(feature.name.strip()))
    ]
    if n_rows < _IDENTIFIER_ROWS or not suspects:
        return ()
    for index in suspects:
        column = training.columns.column(index)
        if column.type().is_floating():
            # Gaps and spreadsheets turn whole numbers into doubles.
            column = ibis.ifelse(training.columns.is_missing(index), ibis.null(), column)
            whole = builtin("floor", ("float64",), "float64")(column)
            metrics[f"fractions{index}"] = column.count(where=whole != column)
        is_counted = chance([column], training.source.dialect) < double(share)
        counted = column if share == 1 else ibis.ifelse(is_counted, column, ibis.null())
        metrics |= {f"distinct{index}": counted.nunique(), f"present{index}": column.count()}
        metrics[f"counted{index}"] = counted.count()
    counts, identifiers = training.rows.aggregate(**metrics), []
    for index in suspects:
        feature, distinct = training.features[index], counts[f"distinct{index}"]
        is_text = feature.type == "text"
        is_unique = distinct >= counts[f"counted{index}"] * (_NEARLY_ALL if is_text else 1)
        is_large = distinct / share >= max(_IDENTIFIER_ROWS, counts[f"present{index}"]) / 2
        if may_leave_out and is_unique and is_large and not counts.get(f"fractions{index}"):
            identifiers.append(feature.name)
        elif is_text and distinct / share > 1.1 * MAX_LEVELS:
            raise too_many_levels(feature)
    return tuple(identifiers)


def too_many_levels(feature: Feature) -> DuckoptError:
    """The error for a categoric feature past the limit."""
    return DuckoptError(
        f"Column {feature.name!r} has more than {MAX_LEVELS:,} levels. "
        "Group them, or name the features to use."
    )
