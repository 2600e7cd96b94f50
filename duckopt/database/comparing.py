"""`duckopt_compare`."""

from typing import Any

from duckopt.database.functions import from_rows
from duckopt.learners.comparison import compare
from duckopt.learners.comparison_options import Comparison
from duckopt.learners.parameters import TEXT, check, declared
from duckopt.pushdown.sources import Source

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
