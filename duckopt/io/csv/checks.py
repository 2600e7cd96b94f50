"""Signs that the values of a CSV file were misread, each with the option that puts it right."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

from duckdb import DuckDBPyRelation as Relation

from duckopt.errors import DuckoptError
from duckopt.model.schema import TIMES, FeatureType
from duckopt.model.spellings import MISSING, NUMBER, warn_of_twins
from duckopt.sqlgen.quoting import quoted, string

# A text column counts as numbers or dates from this share of its distinct values on.
_MOSTLY = 0.8
# Fewer distinct amounts with a unit may well be levels, such as doses.
_MANY = 20
_MOST_COMPARED = 1000

# These are read by Python and by DuckDB.
_GROUPED = "[-+]?(\\d+,\\d+|\\d{1,3}([.,' \u00a0\u202f]\\d{3})+([.,]\\d+)?)"
_WITH_UNIT = r"-?[$€£¥] ?-?\d[\d.,]*|-?\d[\d.,]*( ?[%$€£]| [A-Za-z°/]{1,6}|[ckm]?[gml])"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = (
    rf"(\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/. ](\d\d?|{_MONTH})[-/. ](\d\d){{1,2}}"
    rf"|{_MONTH} \d\d?,? \d{{4}})([ T]\d\d?:\d\d.*)?"
)
_AS_TEXT = "If the column really is text, name it in the CSV option text."


def first(rows: Relation, name: str, condition: str) -> str | None:
    """As text, the least of a column's values that meet a condition on `value`."""
    values = rows.project(f"{quoted(name)} AS value")
    [(found,)] = values.filter(condition).aggregate("min(value)::VARCHAR").fetchall()
    return None if found is None else str(found)


def _is_not_a(kind: str) -> str:
    """The condition that a text `value` is not of a type. DuckDB alone would accept too much."""
    shapes = {"BIGINT": r"-?\d+", "DOUBLE": f"{NUMBER}|(?i:nan)", "BOOLEAN": ".*"}
    shape = shapes.get("DOUBLE" if kind == "FLOAT" else kind, r"\d{4}-\d\d-\d\d.*")
    shape = shape.removesuffix(".*") if kind == "DATE" else shape
    return f"value IS NOT NULL AND (NOT {_matches(shape)} OR try_cast(value AS {kind}) IS NULL)"


def plain_type(rows: Relation, name: str) -> str | None:
    """The type of a text column that holds nothing but plain numbers or ISO dates."""
    # One value settles it for nearly all text, so most columns are not read.
    probe = rows.project(quoted(name)).filter(f"{quoted(name)} IS NOT NULL").limit(1)
    if not first(probe, name, "try_cast(value AS DOUBLE) IS NOT NULL OR value LIKE '____-__-__%'"):
        return None
    if first(rows, name, _matches(r"0\d+|\+\d+|\d{19,}")):
        return None
    kinds = ("BIGINT", "DOUBLE", "DATE")
    return next((kind for kind in kinds if first(rows, name, _is_not_a(kind)) is None), None)


def check_levels(rows: Relation, name: str, options: Mapping[str, Any]) -> None:
    """Refuse a text column that is really numbers or dates, and warn of doubtful levels."""
    shapes = {
        "number": _matches(NUMBER),
        "grouped": f"{_matches(_GROUPED)} AND NOT {_matches(NUMBER)}",
        "unit": _matches(_WITH_UNIT),
        "date": _matches(_DATE),
        "missing": _matches(MISSING),
        "code": _matches(r"0\d+|\+\d+|\d{19,}"),
        "stray": f"NOT {_matches(NUMBER)} AND NOT {_matches(_GROUPED)}",
        "any": "true",
    }
    levels = rows.project(f"{quoted(name)} AS value").filter("value IS NOT NULL").distinct()
    metrics = [f"count(*) FILTER ({is_}), min(value) FILTER ({is_})" for is_ in shapes.values()]
    [found] = levels.aggregate(", ".join(metrics)).fetchall()
    count, example = (dict(zip(shapes, found[start::2], strict=True)) for start in (0, 1))
    enough = max(_MOSTLY * (count["any"] - count["missing"]), 1)
    if count["grouped"] and count["grouped"] + count["number"] >= enough:
        raise _misread(name, example["stray"] or example["grouped"], "numbers", _AS_TEXT)
    if count["date"] >= enough:
        raise _misread(name, example["missing"] or example["date"], "dates", _AS_TEXT)
    if count["unit"] >= max(enough, _MANY):
        raise _misread(name, example["unit"], "numbers", _AS_TEXT)
    if count["number"] >= enough and count["stray"] and not count["code"]:
        raise _misread(name, example["stray"], "numbers", _AS_TEXT)
    if count["missing"] and "nullstr" not in options:
        warnings.warn(
            f"Column {name!r} has the level {example['missing']!r}. "
            "If that means missing, name it in the CSV option nullstr.",
            stacklevel=2,
        )
    warn_of_twins(name, some_levels(rows, name))


def some_levels(rows: Relation, name: str) -> list[str]:
    """A text column's distinct values, up to a limit."""
    levels = rows.project(quoted(name)).distinct().limit(_MOST_COMPARED).fetchall()
    return [level for (level,) in levels if level is not None]


def check_points(texts: Relation, name: str) -> None:
    """Refuse numbers such as 3.750 between semicolons, where a point may separate thousands."""
    thousands = _matches(r" ?-?[1-9]\d{0,2}\.\d{3}")
    example = first(texts, name, thousands)
    if example and not first(texts, name, f"contains(value, '.') AND NOT {thousands}"):
        raise DuckoptError(
            f"In column {name!r}, the point in {example!r} could separate decimals or thousands. "
            "Set the CSV option decimal_separator, and thousands if it applies."
        )


def check_groups(texts: Relation, name: str, separator: str) -> None:
    """Refuse numbers such as 1,25 if that separator is said to stand between thousands."""
    odd = _matches(rf".*{re.escape(separator)}(\d{{0,2}}|\d{{4,}})(\D.*)?")
    if separator.strip() and (example := first(texts, name, odd)):
        raise DuckoptError(
            f"In column {name!r}, the {separator!r} in {example!r} separates no thousands. "
            "Set the CSV option decimal_separator in the place of thousands."
        )


def check_years(rows: Relation, name: str, pattern: str) -> None:
    """Refuse dates whose two digits were read as a whole year."""
    if "%Y" in pattern and first(rows, name, "true") and not first(rows, name, "year(value) > 99"):
        raise DuckoptError(
            f"The years in column {name!r} have two digits. Write %y for %Y in {pattern}."
        )


def check_type(
    rows: Relation, name: str, kind: str, wanted: FeatureType, options: Mapping[str, Any]
) -> None:
    """Refuse text that is not of a feature's type."""
    if pattern := options.get(f"{kind.lower()}format"):
        unfit = f"try_strptime(value, {string(pattern)}) IS NULL"
        if stray := first(rows, name, f"{unfit} AND {_is_not_a(kind)}"):
            raise wrong_type(name, stray, wanted)
    # One stray value keeps a whole column of decimal commas from being read, so it comes first.
    for condition in (f"{_is_not_a(kind)} AND NOT {_matches(_GROUPED)}", _is_not_a(kind)):
        if stray := first(rows, name, condition):
            raise wrong_type(name, stray, wanted)


def wrong_type(name: str, value: str, wanted: FeatureType) -> DuckoptError:
    """The error for a value that a model's feature cannot have."""
    what = "dates" if wanted in TIMES else "booleans" if wanted == "boolean" else "numbers"
    return _misread(name, value, what)


def ambiguous_dates(name: str, kind: str, guess: str) -> DuckoptError:
    """The error for dates such as 01/02/2024."""
    year = "%Y" if "%Y" in guess else "%y"
    orders = [("%d", "%m", year), ("%m", "%d", year), *[(year, "%m", "%d")] * (year == "%y")]
    shape = re.sub("%[dmyY]", "{}", guess)
    return DuckoptError(
        f"The dates in column {name!r} can be read in more than one way. Set the CSV option "
        f"{kind.lower()}format to {' or '.join(shape.format(*order) for order in orders)}."
    )


def _misread(name: str, value: str, what: str, otherwise: str = "") -> DuckoptError:
    if re.fullmatch(MISSING, value):
        fix = "If that means missing, name it in the CSV option nullstr."
    elif what == "dates":
        fix = "Set the CSV option dateformat or timestampformat, for example to %d %b %Y."
    elif re.fullmatch(r"[-+]?\d+,(\d\d?|\d{4,})", value):
        fix = "Set the CSV option decimal_separator to a comma."
    elif re.fullmatch(_GROUPED, value):
        fix = "Set the CSV option decimal_separator or thousands, or both."
    elif re.fullmatch(_WITH_UNIT, value):
        fix = "Remove the unit from the values."
    else:
        fix = "Correct that value or, if it means missing, name it in the CSV option nullstr."
    return DuckoptError(
        f"Column {name!r} should hold {what}, but has {value!r}. {fix} {otherwise}".strip()
    )


def _matches(pattern: str) -> str:
    return f"regexp_full_match(value, {string(pattern)})"
