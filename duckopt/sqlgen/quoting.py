"""Users' names, text and numbers in hand-assembled DuckDB SQL. sqlglot does the quoting."""

import re
from functools import cache

from duckopt.files import has_table_ending

_PART = r'("(?:[^"]|"")+"|[^".]+)'
_PARTS = re.compile(rf"(?:{_PART}\.)?(?:{_PART}\.)?{_PART}")


def is_plain(name: str) -> bool:
    """Whether a name can stand in SQL without quotes."""
    return bool(re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)) and name.lower() not in _keywords()


def identifier(name: str) -> str:
    """A name, quoted if it has to be."""
    return name if is_plain(name) else quoted(name)


def quoted(name: str) -> str:
    """A name in quotes."""
    from sqlglot import exp

    return exp.to_identifier(name, quoted=True).sql("duckdb")


def table_sql(name: str, dialect: str = "duckdb") -> str:
    """A table's name, with dots between catalog, schema and table, as SQL. It never becomes code.

    Plain words stay unquoted, so that each engine folds their case in its own way.
    """
    from sqlglot import exp

    from duckopt.sqlgen.dialects import dialect_named

    is_file = has_table_ending(name) or name.lower().endswith(".json")
    match = None if is_file else _PARTS.fullmatch(name)
    parts = filter(None, match.groups()) if match else [quoted(name)]
    names = [
        exp.to_identifier(part[1:-1].replace('""', '"'), quoted=True)
        if part.startswith('"')
        else exp.to_identifier(part, quoted=not is_plain(part))
        for part in parts
    ]
    return ".".join(one.sql(dialect_named(dialect).syntax) for one in names)


def string(text: str) -> str:
    """A string literal."""
    from sqlglot import exp

    return exp.Literal.string(text).sql("duckdb")


def number_text(value: float) -> str:
    """The shortest text that reads back as this number."""
    return repr(value).removesuffix(".0")


def exponent_text(value: float) -> str:
    """A literal that DuckDB reads as exactly this double. Without an exponent, it is a DECIMAL."""
    text = number_text(value)
    return text if "e" in text else f"{text}e0"


@cache
def _keywords() -> frozenset[str]:
    import duckdb

    query = "SELECT keyword_name FROM duckdb_keywords() WHERE keyword_category <> 'unreserved'"
    with duckdb.connect() as connection:
        # Postgres reads `user` as the session's user.
        return frozenset({"user", *(word for (word,) in connection.execute(query).fetchall())})
