"""A model as text."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from duckopt.model.heads import Head
from duckopt.model.model import Model
from duckopt.predict.node_predictions import Prediction, is_shrunk, observed, predictions
from duckopt.report.importance import importances
from duckopt.report.nodes import exposure_values, formulas_of
from duckopt.report.phrases import (
    MISSING_MARK,
    Branch,
    branches,
    figure,
    flowed,
    formula_terms,
    level_text,
    missing_notes,
    number_format,
    percent,
    printable,
)
from duckopt.report.summary import summary_lines

# With more classes or treatments than this, only the chosen one's figure is shown.
_MOST_COLUMNS = 4
# A longer condition runs on below, so that it does not push every figure to the right.
_WIDEST_CONDITION, _WIDEST_FORMULA = 60, 92
_TOP_FEATURES = 10


class TextColumn(NamedTuple):
    """A column of a table for people."""

    title: str
    cells: Sequence[str]
    is_number: bool = True


def describe(model: Model) -> str:
    """The summary of a fit, then the tree or, for an ensemble, the features that matter most."""
    body = importance_lines(model) if model.is_ensemble else tree_lines(model)
    return "\n".join(map(printable, [*summary_lines(model), "", *body])).rstrip()


def ranked_importances(model: Model) -> list[tuple[str, float]]:
    """The features that lower the loss, each with its share, largest first."""
    pairs = zip(model.features, importances(model), strict=True)
    return sorted(((one.name, share) for one, share in pairs if share), key=lambda pair: -pair[1])


def importance_lines(model: Model) -> list[str]:
    """The most important features, with a bar each."""
    ranked = ranked_importances(model)
    top = ranked[:_TOP_FEATURES]
    lines = table_lines(
        [
            TextColumn("feature", [name for name, _ in top], is_number=False),
            TextColumn("importance", [percent(share) for _, share in top]),
            TextColumn("", ["█" * round(24 * share / top[0][1]) for _, share in top], False),
        ]
    )
    return lines + [f"and {len(ranked) - len(top):,} more"] * (len(ranked) > len(top))


def tree_lines(model: Model) -> list[str]:
    """A line per node: the condition that leads to it, its rows and, at a leaf, the prediction."""
    tree, tests = model.trees[0], branches(model)
    leaves = tree.leaves()
    shown = [*prediction_columns(model, leaves), *_evidence_columns(model, leaves)]
    shown.append(TextColumn("leaf", list(map(str, leaves))))
    by_leaf = dict(zip(leaves, zip(*(column.cells for column in shown), strict=True), strict=True))
    blank, rows = [""] * len(shown), []
    for index, (node, path) in enumerate(zip(tree.nodes, tree.paths(), strict=True)):
        indents = ["   " if upper else "│  " for _, upper in path]
        connector = "" if not path else "└─ " if path[-1][1] else "├─ "
        first, *rest = _condition_lines(tests[index])
        below = "".join(indents) + ("  " if node.split is None else "│ ")
        *above, line = ["".join(indents[:-1]) + connector + first, *(below + one for one in rest)]
        rows += [[one] for one in above]
        rows.append([line, f"{node.n_rows:,}", *by_leaf.get(index, blank)])
    columns = [TextColumn("", (), is_number=False), TextColumn("rows", ()), *shown]
    lines = _align(columns, rows) + _formula_lines(model)
    return [*lines, "", *missing_notes(model, tests)]


def _evidence_columns(model: Model, leaves: Sequence[int]) -> list[TextColumn]:
    """For treatments: how many rows received each, and the chosen one's lead over the next best."""
    nodes, labels, columns = [model.trees[0].nodes[i] for i in leaves], model.heads[0].labels, []
    counts = [[f"{n or 0:,.0f}" for n in (one.details or {}).get("n_treated", ())] for one in nodes]
    if all(len(own) == len(labels) > 0 for own in counts):
        if len(labels) > _MOST_COLUMNS:
            counts = [[own[node.choices[0]]] for own, node in zip(counts, nodes, strict=True)]
        columns.append(TextColumn("treated", list(map("/".join, counts))))
    intervals = [(node.details or {}).get("advantage", ()) for node in nodes]
    if any(known := [[one for one in own if one is not None] for own in intervals]):
        text = number_format([value for own in known for value in own])
        cells = [list(map(text, own)) for own in known]
        joined = ["{} ({} to {})".format(*c) if len(c) == 3 else "".join(c[:1]) for c in cells]
        columns.append(TextColumn("advantage (95%)", joined))
    return columns


def _condition_lines(branch: Branch) -> list[str]:
    """Broken only between a hyperplane's terms, or after a comma."""
    parts = [*(branch.terms or [branch.subject]), *re.split("(?<=,) ", branch.test)]
    parts[-1] += f" {MISSING_MARK}" * branch.takes_missing
    return flowed(filter(None, parts), lambda line: _width(line) <= _WIDEST_CONDITION)


def _formula_lines(model: Model) -> list[str]:
    tree, lines = model.trees[0], []
    for leaf, head in product(tree.leaves(), range(len(model.heads))):
        for formula in formulas_of(model, tree.nodes[leaf], head):
            parts = [f"leaf {leaf}: {formula.name} =", *formula_terms(formula)]
            first, *rest = flowed(parts, lambda line: _width(line) <= _WIDEST_FORMULA)
            lines += [first, *(f"    {line}" for line in rest)]
    return ["", "The figures above are means. Each row follows a formula:", *lines] if lines else []


def prediction_columns(model: Model, nodes: Sequence[int]) -> list[TextColumn]:
    """What some nodes of a single tree predict."""
    shown = [model.trees[0].nodes[index] for index in nodes]
    columns = [
        TextColumn(name.replace("total_", "total ", 1), [figure(round(one, 6)) for one in values])
        for name, values in exposure_values(model, shown).items()
    ]
    by_node, is_alone = [predictions(model, node) for node in shown], len(model.heads) == 1
    unshrunk = [observed(model, node) for node in shown] if is_shrunk(model) else []
    for index, head in enumerate(model.heads):
        own = [one[index] for one in by_node]
        predicted = (
            _label_columns(head, own, is_alone) if head.labels else _value_columns(head, own)
        )
        if unshrunk:
            # The main output: the positive class, a node's own choice, or the first number.
            main = head.main_scores()
            rates = [one[index] for one in unshrunk]
            values = [
                scores[main[choice] if len(main) > 1 else main[0]] for scores, choice in rates
            ]
            column = TextColumn("observed", _cells(head, main[0], values))
            predicted.insert(len(predicted) if head.labels else 1, column)
        columns += predicted
    return columns


def _value_columns(head: Head, own: Sequence[Prediction]) -> list[TextColumn]:
    scores = {head.title(output): output.score or 0 for output in head.outputs()}
    return [
        TextColumn(title, _cells(head, score, [one.scores[score] for one in own]))
        for title, score in scores.items()
    ]


def _cells(head: Head, score: int, values: Sequence[float]) -> list[str]:
    """Values of one of a head's outputs, with the same decimals."""
    return list(map(percent if head.is_probability(score) else number_format(values), values))


def _label_columns(head: Head, own: Sequence[Prediction], is_alone: bool) -> list[TextColumn]:
    labels, is_class = [level_text(label) for label in head.labels], head.is_classification
    chosen = TextColumn(head.target, [labels[one.choice] for one in own], is_number=False)
    if len(labels) == 2 and is_class:
        [event] = head.main_scores()
        cells = [percent(one.scores[event]) for one in own]
        return [chosen, TextColumn(f"P({labels[event]})", cells)]
    if len(labels) > _MOST_COLUMNS or not is_alone:
        cells = _cells(head, 0, [scores[choice] for scores, choice in own])
        return [chosen, TextColumn("share" if is_class else "outcome", cells)]
    cells = _cells(head, 0, [score for one in own for score in one.scores])
    titles = labels if is_class else [f"if {label}" for label in labels]
    return [chosen, *(TextColumn(one, cells[i :: len(labels)]) for i, one in enumerate(titles))]


def table_lines(columns: Sequence[TextColumn]) -> list[str]:
    """Columns side by side, under their titles."""
    return _align(columns, list(zip(*(column.cells for column in columns), strict=True)))


def _align(columns: Sequence[TextColumn], rows: Sequence[Sequence[str]]) -> list[str]:
    """A row with fewer cells than there are columns runs across them."""
    table = [list(map(printable, row)) for row in [[one.title for one in columns], *rows]]
    full = [row for row in table if len(row) == len(columns)]
    widths = [max(map(_width, cells)) for cells in zip(*full, strict=True)]

    def pad(cell: str, width: int, column: TextColumn) -> str:
        padding = " " * (width - _width(cell))
        return padding + cell if column.is_number else cell + padding

    return ["  ".join(map(pad, row, widths, columns)).rstrip() for row in table]


def _width(text: str) -> int:
    """The cells that a text takes in a terminal."""
    if text.isascii():
        return len(text)
    wide = sum(unicodedata.east_asian_width(char) in "WF" for char in text)
    return len(text) + wide - sum(map(bool, map(unicodedata.combining, text)))
