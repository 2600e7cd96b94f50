"""A holdout that takes its share of each class and of each repeated row, inside the engine."""

import ibis

from duckopt.errors import DuckoptError
from duckopt.literals import double
from duckopt.pushdown.hashing import digest, fraction
from duckopt.pushdown.holdouts import narrow
from duckopt.pushdown.profile import Profile

# From this many rows on, a plain draw gives every class close to its share, and needs no sort.
_LARGE = 100_000
_NEARLY_ALL = 0.99


def hold_out(found: Profile, share: float, by_class: bool, seed: int) -> tuple[Profile, Profile]:
    """The rows to fit on, and a share of them to score on."""
    rows, [target] = found.rows, found.rows.targets["y"]
    values = [*map(found.columns.column, range(len(found.features))), target.column]
    values += [] if rows.weight is None else [rows.weight]
    key, is_large = digest(values, found.source.dialect, seed % 2**31), rows.n_rows >= _LARGE
    if is_large and rows.aggregate(n=key.nunique())["n"] >= _NEARLY_ALL * rows.n_rows:
        is_held = fraction(key) < double(share)
    else:
        # Rows are lined up by class and hash, and evenly spaced ones are held out.
        window = ibis.window(group_by=target.column if by_class else None, order_by=key)
        place = ibis.row_number().over(window).cast("float64")
        is_held = ((place + 1) * double(share)).floor() > (place * double(share)).floor()
    flags = rows.table.select(is_held=is_held)
    n_held = rows.fetch(flags.aggregate(n=flags.count(where=flags.is_held)))["n"][0].as_py()
    if not 0 < n_held < rows.n_rows:
        raise DuckoptError(f"{rows.n_rows:,} rows are too few to hold out a share of {share:g}.")
    return narrow(found, ~is_held), narrow(found, is_held)
