"""Users' names, text and numbers in hand-assembled DuckDB SQL. sqlglot does the quoting."""

import re
from functools import cache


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
