"""SQL text as an Ibis expression. Ibis takes a millisecond per node, too long for a forest."""

# Ibis reads a class's annotations from its namespace, where Python 3.14 keeps only postponed ones.
from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ibis.expr.datashape as ds
import ibis.expr.datatypes as dt
import ibis.expr.operations as ops
import sqlglot
import sqlglot.expressions as sge

from duckopt.sqlgen.expressions import Value

# No name or level can hold this character.
_SLOT = "\0"
_LINE_BREAK = re.compile(r"\n *")


@dataclass(frozen=True)
class TemplateText:
    """A format string. `{i[0]}` is the SQL of part i, and `{i[1]}` what follows its `SLOT`."""

    text: str
    # sqlglot's dialect.
    syntax: Any
    dtype: dt.DataType

    def fill(self, parts: Sequence[Any], line_break: str | None = None) -> str:
        """The SQL on one line or, given what stands for a line break in a part, laid out."""
        text = self.text if line_break else _LINE_BREAK.sub(" ", self.text)
        written = (part.sql(self.syntax) for part in parts)
        return text.format(*(one.replace("\n", line_break or "\n").split(_SLOT) for one in written))

    def isin(self, *parts: Any) -> Any:
        """The sqlglot tree, for one of Ibis's own compilers: see `Template`."""
        sql = self.fill(parts)
        # sqlglot may indent what follows a line break, unless it knows that to be in a string.
        return sqlglot.parse_one(sql, self.syntax) if "\n" in sql else sge.Var(this=sql)


class Template(ops.Value):  # type: ignore[misc]
    """A text and its parts, which the user's backend can compile without being patched.

    Ibis's compilers find an operation's rule by the name of its class, and that for `InValues`
    is `value.isin(*options)`. Taking the name thus hands the compiled parts to `TemplateText`.
    """

    value: TemplateText
    options: tuple[ops.Value, ...]

    shape = ds.columnar

    @property
    def dtype(self) -> dt.DataType:
        return self.value.dtype


Template.__name__ = "InValues"
# The place of a number in a template's part.
SLOT = Template(TemplateText(_SLOT, None, dt.float64), ()).to_expr()


def template(text: str, parts: Sequence[Value], dtype: Any, syntax: Any) -> Value:
    """The expression whose SQL is `text`, in the format of `TemplateText`."""
    return Template(TemplateText(text, syntax, dt.dtype(dtype)), tuple(parts)).to_expr()
