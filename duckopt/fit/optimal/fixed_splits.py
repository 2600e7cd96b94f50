"""The user's own splits, and the features that may share a path, in the kernels' terms."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from duckopt.errors import DuckoptError
from duckopt.fit.bin_mapper import BinMapper
from duckopt.fit.finalize.constraints import forbidding_option
from duckopt.fit.settings import Settings
from duckopt.model.schema import Input
from duckopt.model.splits import MissingOnly, Subset, Threshold
from duckopt.predict import formulas
from duckopt.pushdown.cells import CellTable
from duckopt_udfs.common.layout import FIXED, NO_FEATURE, Bytes


def coded_split(
    table: CellTable, mapper: BinMapper, split: Threshold | Subset | MissingOnly, sides: Bytes
) -> int:
    """The cut that divides the cells as a model's split does. Writes its free codes' `sides`."""
    codes = mapper.codes[table.ranks[mapper.index]]
    is_upper = formulas.departs(table.rows, split) != split.missing_upper
    sides[:] = 0
    sides[codes[is_upper & (codes < mapper.n_free)]] = 1
    return max(int(codes[~is_upper].max()) if not is_upper.all() else -1, mapper.n_free - 1)


def path_rules(
    table: CellTable, mappers: Sequence[BinMapper], inputs: Sequence[Input], settings: Settings
) -> dict[str, Any]:
    """The fields of the kernels' `Rules` for `fixed_splits` and `interaction_cst`."""
    columns = {mapper.index: column for column, mapper in enumerate(mappers)}
    fixed = np.zeros(max((one.node + 1 for one in settings.fixed_splits), default=0), FIXED)
    sides = np.zeros((len(fixed), max((one.n_free for one in mappers), default=0)), np.uint8)
    fixed["feature"] = NO_FEATURE
    for one in settings.fixed_splits:
        name = table.features[one.feature].name
        if one.feature not in columns:
            raise DuckoptError(f"fixed_splits cannot split {name!r}: it is constant or left out.")
        mapper = mappers[columns[one.feature]]
        cut, routes_missing = (mapper.n_free + mapper.n_codes) // 2 - 1, False
        sides[one.node, ::2] = 1
        if one.is_frozen:
            forced = mapper.rule.forced_upper
            split = one.split(mapper.feature, forced is not False)
            if option := forbidding_option(split, settings):
                raise DuckoptError(f"{option} forbids the split on {name!r} in fixed_splits.")
            cut = coded_split(table, mapper, split, sides[one.node])
            has_missing = not table.ranks[one.feature].all()
            routes_missing = has_missing and forced is None and one.threshold is not None
        fixed[one.node] = columns[one.feature], cut, one.is_frozen, routes_missing
    owners = [*columns, *(term.feature for term in inputs)]
    groups = [[owner in group for owner in owners] for group in settings.interactions]
    interactions = np.array(groups, bool).reshape(len(groups), len(owners))
    return {"fixed": fixed, "fixed_sides": sides, "interactions": interactions}
