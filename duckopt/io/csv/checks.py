"""Signs that the values of a CSV file were misread, each with the option that fixes it."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

from duckdb import DuckDBPyRelation as Relation

from duckopt.errors import DuckoptError
from duckopt.model.schema import TIMES, FeatureType
from duckopt.model.spellings import MISSING, NUMBER, warn_of_near_duplicates
from duckopt.sqlgen.quoting import quoted, string

# A text column counts as numbers or dates from this share of its distinct values on.
_MIN_TYPED_SHARE = 0.8
# Fewer distinct amounts with a unit may well be levels, such as doses.
_MIN_AMOUNTS = 20
_MOST_COMPARED = 1000

# Both Python and DuckDB run these patterns.
_GROUPED = "[-+]?(\\d+,\\d+|\\d{1,3}([.,' \u00a0\u202f]\\d{3})+([.,]\\d+)?)"
_WITH_UNIT = r"-?[$€£¥] ?-?\d[\d.,]*|-?\d[\d.,]*( ?[%$€£]| [A-Za-z°/]{1,6}|[ckm]?[gml])"
_CODE = r"0\d+|\+\d+|\d{19,}"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = (
    rf"(\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/. ](\d\d?|{_MONTH})[-/. ](\d\d){{1,2}}"
    rf"|{_MONTH} \d\d?,? \d{{4}})([ T]\d\d?:\d\d.*)?"
)
_AS_TEXT = "If the column really is text, name it in the CSV option text."


def least(rows: Relation, name: str, condition: str) -> str | None:
    """As text, the least of a column's values that meet a condition on `value`."""
    values = rows.project(f"{quoted(name)} AS value")
    [(text,)] = values.filter(condition).aggregate("min(value)::VARCHAR").fetchall()
    return None if text is None else str(text)


def _is_invalid(kind: str) -> str:
    """The condition that a text `value` is not of a type. DuckDB alone would accept too much."""
    shapes = {"BIGINT": r"-?\d+", "DOUBLE": f"{NUMBER}|(?i:nan)", "BOOLEAN": ".*"}
    shape = shapes.get("DOUBLE" if kind == "FLOAT" else kind, r"\d{4}-\d\d-\d\d.*")
    shape = shape.removesuffix(".*") if kind == "DATE" else shape
    return f"value IS NOT NULL AND (NOT {_matches(shape)} OR try_cast(value AS {kind}) IS NULL)"


def plain_type(rows: Relation, name: str) -> str | None:
    """The type of a text column that holds nothing but plain numbers or ISO dates."""
    # One value rules out nearly all text, so most columns are not read.
    probe = rows.project(quoted(name)).filter(f"{quoted(name)} IS NOT NULL").limit(1)
    if not least(probe, name, "try_cast(value AS DOUBLE) IS NOT NULL OR value LIKE '____-__-__%'"):
        return None
    if least(rows, name, _matches(_CODE)):
        return None
    kinds = ("BIGINT", "DOUBLE", "DATE")
    return next((kind for kind in kinds if least(rows, name, _is_invalid(kind)) is None), None)


def check_levels(rows: Relation, name: str, options: Mapping[str, Any]) -> None:
    """Refuse a text column that is really numbers or dates, and warn of suspicious levels."""
    shapes = {
        "number": _matches(NUMBER),
        "grouped": f"{_matches(_GROUPED)} AND NOT {_matches(NUMBER)}",
        "unit": _matches(_WITH_UNIT),
        "date": _matches(_DATE),
        "missing": _matches(MISSING),
        "code": _matches(_CODE),
        "invalid": f"NOT {_matches(NUMBER)} AND NOT {_matches(_GROUPED)}",
        "any": "true",
    }
    levels = rows.project(f"{quoted(name)} AS value").filter("value IS NOT NULL").distinct()
    metrics = [f"count(*) FILTER ({is_}), min(value) FILTER ({is_})" for is_ in shapes.values()]
    [row] = levels.aggregate(", ".join(metrics)).fetchall()
    count, example = (dict(zip(shapes, row[start::2], strict=True)) for start in (0, 1))
    enough = max(_MIN_TYPED_SHARE * (count["any"] - count["missing"]), 1)
    if count["grouped"] and count["grouped"] + count["number"] >= enough:
        raise _misread(name, example["invalid"] or example["grouped"], "numbers", _AS_TEXT)
    if count["date"] >= enough:
        raise _misread(name, example["missing"] or example["date"], "dates", _AS_TEXT)
    if count["unit"] >= max(enough, _MIN_AMOUNTS):
        raise _misread(name, example["unit"], "numbers", _AS_TEXT)
    if count["number"] >= enough and count["invalid"] and not count["code"]:
        raise _misread(name, example["invalid"], "numbers", _AS_TEXT)
    if count["missing"] and "nullstr" not in options:
        warnings.warn(
            f"Column {name!r} has the level {example['missing']!r}. "
            "If that means missing, name it in the CSV option nullstr.",
            stacklevel=2,
        )
    warn_of_near_duplicates(name, sample_levels(rows, name))


def sample_levels(rows: Relation, name: str) -> list[str]:
    """A text column's distinct values, up to a limit."""
    levels = rows.project(quoted(name)).distinct().limit(_MOST_COMPARED).fetchall()
    return [level for (level,) in levels if level is not None]


def check_decimal_points(texts: Relation, name: str) -> None:
    """Refuse numbers such as 3.750 between semicolons, where a point may separate thousands."""
    thousands = _matches(r" ?-?[1-9]\d{0,2}\.\d{3}")
    example = least(texts, name, thousands)
    if example and not least(texts, name, f"contains(value, '.') AND NOT {thousands}"):
        raise DuckoptError(
            f"In column {name!r}, the point in {example!r} could separate decimals or thousands. "
            "Set the CSV option decimal_separator, and thousands if it applies."
        )


def check_thousands(texts: Relation, name: str, separator: str) -> None:
    """Refuse numbers such as 1,25 if that separator is said to stand between thousands."""
    odd = _matches(rf".*{re.escape(separator)}(\d{{0,2}}|\d{{4,}})(\D.*)?")
    if separator.strip() and (example := least(texts, name, odd)):
        raise DuckoptError(
            f"In column {name!r}, the {separator!r} in {example!r} separates no thousands. "
            "Set the CSV option decimal_separator in the place of thousands."
        )


def check_years(rows: Relation, name: str, pattern: str) -> None:
    """Refuse dates whose two digits were read as a whole year."""
    if "%Y" in pattern and least(rows, name, "true") and not least(rows, name, "year(value) > 99"):
        raise DuckoptError(
            f"The years in column {name!r} have two digits. Write %y for %Y in {pattern}."
        )


def check_type(
    rows: Relation, name: str, kind: str, wanted: FeatureType, options: Mapping[str, Any]
) -> None:
    """Refuse text that is not of a feature's type."""
    if pattern := options.get(f"{kind.lower()}format"):
        unfit = f"try_strptime(value, {string(pattern)}) IS NULL"
        if invalid := least(rows, name, f"{unfit} AND {_is_invalid(kind)}"):
            raise wrong_type(name, invalid, wanted)
    # One invalid value keeps a whole column of decimal commas from being read, so it comes first.
    for condition in (
        f"{_is_invalid(kind)} AND NOT {_matches(_GROUPED)}",
        _is_invalid(kind),
    ):
        if invalid := least(rows, name, condition):
            raise wrong_type(name, invalid, wanted)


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
