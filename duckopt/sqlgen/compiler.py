"""Turning an Ibis expression into text: Ibis's compiler, and what duckopt adds to it."""

import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import ibis
import ibis.expr.datashape as ds
import ibis.expr.datatypes as dt
import ibis.expr.operations as ops
import sqlglot
import sqlglot.expressions as sge
from ibis.backends.sql import compilers
from ibis.backends.sql.compilers.base import SQLGlotCompiler
from sqlglot.generator import Generator

from duckopt.errors import DuckoptError
from duckopt.sqlgen.dialects import DUCKDB, Dialect
from duckopt.sqlgen.literals import double
from duckopt.sqlgen.quoting import exponent_text
from duckopt.sqlgen.select_except import hide_by_joins, hide_by_subqueries

# No name or level can hold this character.
_GAP = "\0"
_FINITE = re.compile(r"-?\d+(\.\d+)?(e[-+]\d+)?")
_LINE_BREAK = re.compile(r"\n *")


class Template(ops.Value):  # type: ignore[misc]
    """SQL as a format string. `{i[0]}` is a part's SQL, and `{i[1]}` what follows its `BLANK`."""

    text: str
    parts: tuple[ops.Value, ...]
    dtype: dt.DataType

    shape = ds.columnar


class Blank(ops.Value):  # type: ignore[misc]
    """The place of a number in a template's part."""

    dtype = dt.float64
    shape = ds.scalar


BLANK = Blank().to_expr()


class _SparkOptions(ibis.config.Config):  # type: ignore[misc]
    """Ibis's compiler reads these, but only its backend sets them, and that needs pyspark."""

    treat_nan_as_null: bool = False


def compile_sql(
    expression: Any,
    dialect: Dialect,
    *,
    edit: Callable[[Any], None] | None = None,
    pretty: bool = False,
) -> str:
    """The SQL of an Ibis table expression. `edit` may change its sqlglot tree first."""
    compiler = _compiler(dialect)
    query = compiler.to_sqlglot(expression)
    if edit:
        edit(query)
    if dialect.hides_by == "lateral":
        # Without a fence, Postgres copies each working column to every use of it.
        hide_by_joins(query, is_fenced=dialect.name == "postgres")
    elif dialect.hides_by == "subquery":
        hide_by_subqueries(query)
    for node in reversed(list(query.find_all(sge.Var))):
        if "parts" in node.args:
            text = node.this if pretty else _LINE_BREAK.sub(" ", node.this)
            line_break = Generator.SENTINEL_LINE_BREAK if pretty else "\n"
            node.set("this", _fill(text, node.args.pop("parts"), compiler.dialect, line_break))
    sql = str(query.sql(dialect=compiler.dialect, pretty=pretty, copy=False))
    # `literal` takes this apart in strings, but nothing can in a name.
    if dialect.name == "pyspark" and (found := re.search(r"\$\{\S+?\}", sql)):
        raise DuckoptError(f"Spark would replace {found[0]} in a column's name. Rename it.")
    return sql


def number_sql(value: int | float, dialect: Dialect) -> str:
    """The SQL of a whole number, or of a double."""
    if isinstance(value, int):
        return str(value)
    value = float(value)
    if dialect.has_exponents and _FINITE.fullmatch(repr(value)):
        return exponent_text(value)
    return _double_sql(dialect).format(repr(value))


@cache
def _double_sql(dialect: Dialect) -> str:
    compiler = getattr(compilers, dialect.name).compiler
    cast = compiler.to_sqlglot(double(1.5).name("x")).expressions[0].unalias()
    return str(cast.sql(compiler.dialect)).replace("1.5", "{}")


def _fill(text: str, parts: Sequence[Any], dialect: Any, line_break: str = "\n") -> str:
    """A template's SQL. `line_break` stands for those in its parts' names and strings."""
    written = (part.sql(dialect).replace("\n", line_break) for part in parts)
    return text.format(*(part.split(_GAP) for part in written))


def _visit_template(compiler: Any, op: Any, *, text: str, parts: Any, dtype: Any) -> Any:
    """How the user's own backend compiles a template."""
    sql = _fill(_LINE_BREAK.sub(" ", text), parts, compiler.dialect)
    # sqlglot may indent what follows a line break, unless it knows that to be in a string.
    return sqlglot.parse_one(sql, compiler.dialect) if "\n" in sql else sge.Var(this=sql)


# Ibis's compilers find the rule for an operation by its name.
SQLGlotCompiler.visit_Template = _visit_template
SQLGlotCompiler.visit_Blank = lambda compiler, op: sge.Var(this=_GAP)


@cache
def _compiler(dialect: Dialect) -> Any:
    if dialect.name == "pyspark" and ibis.options.pyspark is None:
        ibis.options.pyspark = _SparkOptions()

    class Compiler(type(getattr(compilers, dialect.name).compiler)):  # type: ignore[misc]
        def visit_Template(self, op: Any, *, text: str, parts: Any, dtype: Any) -> Any:
            # A Var prints only `this`, and edits still find the columns in its parts.
            node = sge.Var(this=text)
            node.set("parts", list(parts))
            return node

        def visit_Cast(self, op: Any, *, arg: Any, to: Any) -> Any:
            text = op.arg.value if isinstance(op.arg, ops.Literal) and to.is_float64() else None
            if dialect.has_exponents and isinstance(text, str) and _FINITE.fullmatch(text):
                number = sge.Var(this=number_sql(float(text), dialect))
                # After a minus, a second one would start a comment.
                return sge.Paren(this=number) if text.startswith("-") else number
            return super().visit_Cast(op, arg=arg, to=to)

        def visit_ScalarUDF(self, op: Any, **arguments: Any) -> Any:
            return _collate(super().visit_ScalarUDF(op, **arguments), dialect)

    return Compiler()


def _collate(call: Any, dialect: Dialect) -> Any:
    """Ibis cannot write COLLATE, which does the work of `exact_text` at no cost."""
    if dialect == DUCKDB and isinstance(call, sge.Decode) and isinstance(call.this, sge.Encode):
        text, name = sge.Cast(this=call.this.this, to=sge.DataType.build("text")), "binary"
    elif isinstance(call, sge.Anonymous) and call.name.lower() == "textin":
        text, name = call.expressions[0].expressions[0], "C"
    elif isinstance(call, sge.Anonymous) and call.name == "`collate`":
        # Ibis quotes this keyword for BigQuery, as if it named a function of the user's.
        return sge.Collate(this=call.expressions[0], expression=call.expressions[1])
    else:
        return call
    return sge.Collate(this=text, expression=sge.to_identifier(name, quoted=True))
