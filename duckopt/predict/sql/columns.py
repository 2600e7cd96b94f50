"""A table's columns as the features of a model, in Ibis."""

from collections.abc import Sequence
from itertools import count

import ibis

from duckopt.errors import DuckoptError, UnsupportedTypeError
from duckopt.model.schema import NUMBERS, TIMES, Feature, FeatureType, Level, find_column
from duckopt.model.spellings import flag_spellings, respelt_numbers
from duckopt.model.splits import Split
from duckopt.predict.formulas import Algebra, Vector, departs, total
from duckopt.sqlgen import expressions
from duckopt.sqlgen.dialects import Dialect, builtin, exact_text
from duckopt.sqlgen.literals import double, is_among, literal
from duckopt.sqlgen.types import IBIS_TYPES, Table, feature_type, is_missing

_FLAG_TYPES = ("text", "boolean", "integer")
_SPARK_COMPILED_TREES = 16
_COMPATIBLE_TYPES: dict[FeatureType, tuple[str, ...]] = {
    "integer": NUMBERS,
    "float": NUMBERS,
    "float32": NUMBERS,
    "date": ("timestamp",),
    "timestamp": ("date",),
    "text": ("integer",),
}


class TableRows(Algebra):
    """The rows of an Ibis table. Features are matched by name, when first read."""

    def __init__(self, table: Table, features: Sequence[Feature], dialect: Dialect) -> None:
        self.table, self.features, self.dialect = table, features, dialect
        self._columns: dict[int, Vector] = {}
        # By name, in lower case: the features whose levels are a yes and a no.
        self._flags: dict[str, Vector] = {}
        self._conditions: dict[Split, Vector] = {}

    def departs(self, split: Split) -> Vector:
        """`formulas.departs`, built once per split."""
        if split not in self._conditions:
            self._conditions[split] = departs(self, split)
        return self._conditions[split]

    def column(self, feature: int) -> Vector:
        """A feature in the type that splits compare."""
        if feature not in self._columns:
            self._columns[feature] = self._read(self.features[feature])
        return self._columns[feature]

    def _read(self, feature: Feature) -> Vector:
        schema = self.table.schema()
        name = feature.name if feature.name in schema else find_column(schema.names, feature.name)
        if name is None:
            raise DuckoptError(f"The data has no column {feature.name!r}, which the model needs.")
        column = self.table[name]
        actual = feature_type(column.type())
        if column.type().is_null():
            return column.cast(IBIS_TYPES[feature.type])
        is_naive = (actual, feature.type) == ("timestamp", "timestamptz")
        if is_naive and self.dialect.name == "pyspark":
            # Ibis shows Spark's instants as timestamps without a time zone.
            return column
        if flags := flag_spellings(feature.levels) if actual in _FLAG_TYPES else None:
            text = expressions.cast(column, "string")
            lowered = self._flags[feature.name] = text.lower()
            known = [(is_among(lowered, words), literal(one)) for one, words in flags.items()]
            return self.cases(known, text)
        if actual != feature.type and actual not in _COMPATIBLE_TYPES.get(feature.type, ()):
            raise UnsupportedTypeError(
                f"Column {name!r} has type {column.type()}, "
                f"but the model was trained on {feature.type} values."
            )
        if feature.type == "text":
            codes = respelt_numbers(feature.levels) if actual == "integer" else {}
            known = [(column == number, literal(level)) for number, level in codes.items()]
            return exact_text(self.cases(known, column.cast("string")), self.dialect)
        has_nanoseconds = column.type().is_timestamp() and (column.type().scale or 0) > 6
        if feature.type in TIMES and (actual != feature.type or has_nanoseconds):
            return column.cast(IBIS_TYPES[feature.type])
        return column.cast("float64") if actual in ("float", "float32") else column

    def number(self, value: float) -> Vector:
        return double(value)

    def value(self, feature: int) -> Vector:
        return self.column(feature).cast("float64")

    def time_count(self, feature: int) -> Vector:
        """A date in days or a timestamp in microseconds, as in a threshold, but a double."""
        column, kind = self.column(feature), self.features[feature].type
        takes = (str(column.type()),)
        if self.dialect.name == "pyspark":
            return _spark_time_count(column, kind)
        seconds = builtin("date_part", ("string", *takes), "float64")("epoch", column)
        if kind == "date":
            return seconds / double(86_400)
        return builtin("round", ("float64",), "float64")(seconds * double(1e6))

    def is_missing(self, feature: int) -> Vector:
        column = self.column(feature)
        return is_missing(self._flags.get(self.features[feature].name, column), self.dialect)

    def is_in(self, feature: int, levels: Sequence[Level]) -> Vector:
        column, schema = self.column(feature), self.features[feature]
        if schema.name in self._flags:
            column, flags = self._flags[schema.name], flag_spellings(schema.levels)
            levels = [word for level in levels for word in flags[level]]
        return is_among(column, levels)

    def compare(self, feature: int, threshold: float, upper: bool) -> Vector:
        column, schema = self.column(feature), self.features[feature]
        bound = self._moment(schema, threshold) if schema.type in TIMES else literal(threshold)
        return expressions.compare(column, bound, upper, self.dialect.has_nan)

    def _moment(self, feature: Feature, ticks: float) -> Vector:
        moment, dtype = feature.moment(ticks), ibis.dtype(IBIS_TYPES[feature.type])
        if self.dialect.name == "pyspark" and feature.type == "timestamp":
            # Ibis's literal would be an instant, and so depend on the session's time zone.
            return builtin("to_timestamp_ntz", ("string",), "timestamp")(str(moment))
        if self.dialect.name == "trino" and feature.type != "date":
            # Ibis's literal would keep only milliseconds.
            return expressions.cast(str(moment), dtype.copy(scale=6))
        return ibis.literal(moment, type=dtype)

    def exceeds(self, value: Vector, threshold: float) -> Vector:
        return expressions.compare(value, double(threshold), True, self.dialect.has_nan)

    def cases(self, branches: Sequence[tuple[Vector, Vector]], default: Vector) -> Vector:
        return expressions.cases(branches, default)

    def add_trees(self, parts: Sequence[Vector]) -> Vector:
        if self.dialect.name != "pyspark" or len(parts) <= _SPARK_COMPILED_TREES:
            return total(parts)
        # Spark parses nested calls far faster than nested parentheses. Inside a lambda, it
        # interprets the sum instead of generating one huge Java method for it.
        value = total(parts, builtin("try_add", ("float64", "float64"), "float64"))
        once = ibis.array([0]).map(lambda _: value)
        return builtin("element_at", ("array<float64>", "int32"), "float64")(once, 1)

    def exp(self, value: Vector) -> Vector:
        return value.exp()

    def greatest(self, values: Sequence[Vector]) -> Vector:
        return ibis.greatest(*values) if len(values) > 1 else values[0]


class StagedRows(TableRows):
    """Rows whose table gains a projection of working columns at each `keep`."""

    def __init__(
        self, table: Table, features: Sequence[Feature], dialect: Dialect, stem: str
    ) -> None:
        super().__init__(table, features, dialect)
        self._names = (f"__duckopt_{stem}_{index}" for index in count())

    def keep(self, values: list[Vector]) -> list[Vector]:
        added = {next(self._names): value for value in values}
        super().__init__(self.extend(self.table.columns, added), self.features, self.dialect)
        return [expressions.column(self.table, name) for name in added]

    def extend(self, kept: Sequence[str], added: dict[str, Vector]) -> Table:
        """Some of the table's columns, and new ones, which may read any earlier projection."""
        moved = {name: expressions.read_from(value, self.table) for name, value in added.items()}
        return expressions.extend(self.table, kept, moved)


def _spark_time_count(column: Vector, kind: FeatureType) -> Vector:
    if kind == "timestamptz":
        return builtin("unix_micros", (str(column.type()),), "int64")(column).cast("float64")
    days = builtin("unix_date", ("date",), "int32")(column.cast("date")).cast("float64")
    if kind == "date":
        return days
    # Spark would count the microseconds of a wall-clock time in the session's time zone.
    part = builtin("date_part", ("string", "timestamp"), "decimal")
    minutes = (days * 24 + column.hour()) * 60 + column.minute()
    return minutes * double(6e7) + (part("second", column) * 10**6).cast("float64")
