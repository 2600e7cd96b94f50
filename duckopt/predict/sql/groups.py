"""A model per group of rows, as one set of expressions."""

from collections.abc import Sequence

import ibis

from duckopt.model.model import Model
from duckopt.predict.formulas import Vector
from duckopt.predict.sql.compiler import TableScorer, output_names
from duckopt.sqlgen.dialects import Dialect
from duckopt.sqlgen.expressions import extend
from duckopt.sqlgen.literals import integer
from duckopt.sqlgen.types import Table

# The position of a row's model, or NULL if it has none.
GROUP = "__duckopt_group"


def score_groups(models: Sequence[Model], table: Table, dialect: Dialect, prefix: str) -> Table:
    """The table with the outputs of single trees. A binary search finds each row's tree."""
    scorers = [TableScorer(model, table, dialect) for model in models]
    outputs = [
        dict(zip(names, [*scorer.outputs(model.columns()), *scorer.leaf_columns()], strict=True))
        for model, scorer in zip(models, scorers, strict=True)
        for names in [output_names(model, prefix)]
    ]
    group, cases = table[GROUP], scorers[0].rows.cases

    def search(values: Sequence[Vector], start: int) -> Vector:
        if len(values) == 1:
            return values[0]
        half = len(values) // 2
        lower, upper = search(values[:half], start), search(values[half:], start + half)
        return cases([(group < integer(start + half), lower)], upper)

    added = {}
    for name, example in {name: value for own in outputs for name, value in own.items()}.items():
        null = ibis.null(example.type())
        values = [own.get(name, null) for own in outputs]
        added[name] = cases([(group.isnull(), null)], search(values, 0))
    return extend(table, table.columns, added)
