"""Dividing a table's rows in two inside the engine, whatever their order."""

from dataclasses import replace

import ibis

from duckopt.errors import DuckoptError
from duckopt.literals import double
from duckopt.pushdown.hashing import digest, fraction
from duckopt.pushdown.profile import Profile
from duckopt.tasks.rows import Expression

# From this many rows on, a plain draw gives every class close to its share, and needs no sort.
_LARGE = 100_000
_NEARLY_ALL = 0.99
_TARGET, _WEIGHT, _HELD = "__duckopt_target", "__duckopt_weight", "__duckopt_held"


def hold_out(found: Profile, share: float, by_class: bool, seed: int) -> tuple[Profile, Profile]:
    """The rows to fit on, and a share of them to score on. Repeated rows fall on both sides."""
    rows, [target] = found.rows, found.rows.targets["y"]
    staged = {_TARGET: target.column} | ({} if rows.weight is None else {_WEIGHT: rows.weight})
    values = [*map(found.columns.column, range(len(found.features))), *staged.values()]
    key = digest(values, found.source.dialect, seed % 2**31)
    is_large = rows.n_rows >= _LARGE
    if is_large and rows.aggregate(n=key.nunique())["n"] >= _NEARLY_ALL * rows.n_rows:
        is_held = fraction(key) < double(share)
    else:
        # Rows are lined up by class and hash, and evenly spaced ones are held out.
        window = ibis.window(group_by=target.column if by_class else None, order_by=key)
        place = ibis.row_number().over(window).cast("float64")
        is_held = ((place + 1) * double(share)).floor() > (place * double(share)).floor()
    table = rows.table.mutate(**staged, **{_HELD: is_held})
    n_held = found.source.fetch(table.aggregate(n=table.count(where=table[_HELD])))["n"][0].as_py()
    if not 0 < n_held < rows.n_rows:
        raise DuckoptError(f"{rows.n_rows:,} rows are too few to hold out a share of {share:g}.")

    def part(kept: Expression, n_rows: int) -> Profile:
        targets = {"y": (target._replace(column=kept[_TARGET]),)}
        weight = None if rows.weight is None else kept[_WEIGHT]
        own = replace(rows, table=kept, targets=targets, weight=weight, n_rows=n_rows)
        return replace(found, rows=own)

    fitting = part(table.filter(~table[_HELD]), rows.n_rows - n_held)
    return fitting, part(table.filter(table[_HELD]), n_held)
