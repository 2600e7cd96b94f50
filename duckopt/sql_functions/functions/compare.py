"""`duckopt_compare`."""

from typing import Any

from duckopt.catalog.comparison import Comparison, compare
from duckopt.io.sources import Source
from duckopt.learners.parameters.declaration import TEXT, check, declared
from duckopt.sql_functions.table_function import from_rows

_COLUMNS = {
    "learner": "VARCHAR",
    "metric": "VARCHAR",
    "score": "DOUBLE",
    "auc": "DOUBLE",
    "leaves": "BIGINT",
    "seconds": "DOUBLE",
}


def _compare(source: Source, target: Any, options: dict[str, Any]) -> Any:
    check("The target", target, TEXT)
    return compare(source, target, **options)


FUNCTIONS = [
    from_rows(
        "duckopt_compare",
        _compare,
        _COLUMNS,
        {one.name: one.kind.form for one in declared(Comparison)},
    )
]
