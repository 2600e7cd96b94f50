"""A model's leaves as a table of rules."""

import pyarrow as pa
import pyarrow.compute as pc

from duckopt.model.model import LEAF_ID, Model
from duckopt.predict.conditions import SqlWording, steps_to
from duckopt.predict.sql.compiler import arrow_type
from duckopt.report.nodes import formulas_of, member, observed_values, output_values
from duckopt.report.phrases import formula_text


def rules_table(model: Model) -> pa.Table:
    """A row per leaf. Its rule, as a WHERE clause in DuckDB, selects exactly the leaf's rows."""
    if not model.is_ensemble:
        table = _tree_rules(model)
        return _with_exposure(table, model) if model.summary.exposure_column else table
    tables = [_tree_rules(member(model, index)) for index in range(len(model.trees))]
    numbered = [
        table.add_column(0, "tree_id", pa.array([index] * len(table), pa.int32()))
        for index, table in enumerate(tables)
    ]
    return pa.concat_tables(numbered, promote_options="default")


def _with_exposure(table: pa.Table, model: Model) -> pa.Table:
    """Add each leaf's exposure and, if it predicts a mean rate, the total of each target."""
    [tree] = model.trees
    exposure = pa.array([tree.nodes[leaf].weight for leaf in tree.leaves()])
    table = table.append_column("exposure", exposure)
    if model.is_lookup and model.parameters.get("criterion") not in ("hinge", "absolute_error"):
        for head, column in zip(model.heads, model.columns(), strict=True):
            observed = f"observed_{column.name}"
            rates = table[observed if observed in table.column_names else column.name]
            table = table.append_column(f"total_{head.target}", pc.multiply(rates, exposure))
    return table


def _tree_rules(model: Model) -> pa.Table:
    tree, wording = model.trees[0], SqlWording(model.features)
    leaves, paths = tree.leaves(), steps_to(tree)
    nodes = [tree.nodes[leaf] for leaf in leaves]
    columns = {
        LEAF_ID: pa.array(leaves, pa.int32()),
        "rule": pa.array([wording.rule(paths[leaf]) for leaf in leaves]),
        "n_rows": pa.array([node.n_rows for node in nodes], pa.int64()),
    }
    values, observed = output_values(model, nodes), observed_values(model, nodes)
    for column in model.columns():
        columns[column.name] = pa.array(values[column.name], arrow_type(model, column))
        if column.name in observed:
            columns[f"observed_{column.name}"] = pa.array(observed[column.name], pa.float64())
    more = [model.heads[0].leaf_columns(tree, leaf) for leaf in leaves]
    for name in dict.fromkeys(name for own in more for name in own):
        columns[name] = pa.array([own.get(name) for own in more], pa.float64())
    if model.inputs:
        heads = range(len(model.heads))
        by_leaf = [[one for i in heads for one in formulas_of(model, node, i)] for node in nodes]
        texts = [
            "; ".join(f"{f.name} = {formula_text(f, 15, '*')}" for f in own) for own in by_leaf
        ]
        columns["formula"] = pa.array([text or None for text in texts], pa.string())
    return pa.table(columns)
