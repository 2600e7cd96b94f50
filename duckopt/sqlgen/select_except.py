"""Hiding a query's working columns on engines that have no `SELECT * EXCEPT`.

The query is a stack of levels over a table, `SELECT * EXCEPT (w), ... FROM (SELECT *, ... AS w
FROM t)`, of any depth. Both rewrites change it in place, to `SELECT t.*, ... FROM t`, and leave
any other query alone.
"""

from typing import Any

import sqlglot.expressions as sge


def hide_by_joins(query: Any, is_fenced: bool) -> None:
    """Make each level a lateral join."""
    levels, source = _levels(query)
    if not levels:
        return
    level_of: dict[str, str] = {}
    joins = []
    for level in levels:
        added = _added(level.this, source, level_of)
        level_of |= {one.output_name: level.alias for one in added}
        select = sge.Select(expressions=added)
        inner = sge.Subquery(this=select.offset(0, copy=False) if is_fenced else select)
        joins.append(
            sge.Join(this=sge.Lateral(this=inner, alias=level.args["alias"]), kind="CROSS")
        )
    _finish(query, source, _outputs(query, source, level_of))
    query.set("joins", joins)


def hide_by_subqueries(query: Any) -> None:
    """Make each output a scalar subquery over the levels, which read the table from outside."""
    levels, source = _levels(query)
    if not levels:
        return
    level_of: dict[str, str] = {}
    aliases = [level.alias for level in levels]
    for level in levels:
        added = _added(level.this, source, level_of)
        names = [*level_of, *(one.output_name for one in added)]
        level_of = dict.fromkeys(names, level.alias)
    levels[0].set("this", sge.Select(expressions=levels[0].this.expressions[1:]))
    # SQLite's parser takes only some ten nested subqueries, so the levels stand side by side.
    steps = [sge.CTE(this=level.this, alias=level.args["alias"]) for level in levels]
    for step, below in zip(steps[1:], aliases, strict=False):
        step.this.from_(sge.Table(this=_name(below)), copy=False)
    for step in steps[:-1]:
        # Without a fence, it would copy each working column to every use of it.
        step.this.limit(1, copy=False).offset(0, copy=False)
    top = sge.Select(with_=sge.With(expressions=steps)).from_(sge.Table(this=_name(aliases[-1])))
    outputs = [
        top.select(one.unalias()).subquery(one.args["alias"], copy=False)
        for one in _outputs(query, source, level_of)
    ]
    _finish(query, source, outputs)


def _levels(query: Any) -> tuple[list[Any], Any]:
    """The subqueries under a query that hides columns, innermost first, and the table."""
    star = query.expressions[0]
    if not (isinstance(star, sge.Star) and star.args.get("except_")):
        return [], None
    levels: list[Any] = []
    source = query.args["from_"].this
    while isinstance(source, sge.Subquery):
        levels.insert(0, source)
        source = source.this.args["from_"].this
    return levels, source


def _added(select: Any, source: Any, level_of: dict[str, str]) -> list[Any]:
    """The columns that a level adds, now reading each name from its level or else the table."""
    added = list(select.expressions[1:])
    for column in [column for one in added for column in one.find_all(sge.Column)]:
        column.set("table", _name(level_of.get(column.name, source.alias)))
    return added


def _outputs(query: Any, source: Any, level_of: dict[str, str]) -> list[Any]:
    """The levels' columns that are not hidden, and then the query's own."""
    hidden = {column.name for column in query.expressions[0].args["except_"]}
    shown = [
        sge.column(name, alias, quoted=True).as_(name, quoted=True)
        for name, alias in level_of.items()
        if name not in hidden
    ]
    return [*shown, *_added(query, source, level_of)]


def _finish(query: Any, source: Any, outputs: list[Any]) -> None:
    everything = sge.Column(this=sge.Star(), table=_name(source.alias))
    query.set("expressions", [everything, *outputs])
    query.set("from_", sge.From(this=source))


def _name(alias: str) -> Any:
    return sge.to_identifier(alias, quoted=True)
