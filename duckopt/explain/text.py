"""A model as text."""

from duckopt.model.heads import ClassHead, Head, SurvivalHead, TreatmentHead, label_text
from duckopt.model.model import Model
from duckopt.model.tree import Node
from duckopt.scoring.rules import Wording

_STATUS = {
    "optimal": "proved optimal",
    "local_optimum": "a local optimum",
    "greedy": "grown greedily",
    "time_limit": "stopped by the time limit",
}


def describe(model: Model) -> str:
    """The summary of a fit and, for a single tree, the tree."""
    lines = summary_lines(model)
    return "\n".join(
        map(_printable, lines if model.is_ensemble else [*lines, "", *tree_lines(model)])
    )


def summary_lines(model: Model) -> list[str]:
    """What was fitted, how well, and what was left out."""
    summary = model.summary
    targets = ", ".join(name for names in summary.targets.values() for name in names)
    size = _count(sum(len(tree.leaves()) for tree in model.trees), "leaf", "leaves")
    size = f"{_count(len(model.trees), 'tree')}, {size}" if model.is_ensemble else size
    depth = max(tree.depth() for tree in model.trees)
    lines = [
        f"{model.learner} for {targets}: {size}, depth {depth}, {_count(summary.n_rows, 'row')}",
        f"Objective {summary.objective:.4g} at cp {summary.cp:.3g}, {_STATUS[summary.status]}",
    ]
    if summary.n_rows_without_target:
        lines.append(f"Left out: {_count(summary.n_rows_without_target, 'row')} with no target")
    if summary.identifiers:
        lines.append(f"Left out as identifiers: {', '.join(summary.identifiers)}")
    return [*lines, *summary.notes]


def tree_lines(model: Model) -> list[str]:
    """A line per node: the condition that leads to it and, at a leaf, the prediction."""
    tree, wording = model.trees[0], Wording(model.features)
    splits, lines = dict(tree.splits()), []
    for index, (node, path) in enumerate(zip(tree.nodes, tree.paths(), strict=True)):
        line = "all rows"
        if path:
            rails = "".join("    " if upper else "|   " for _, upper in path[:-1])
            parent, upper = path[-1]
            line = f"{rails}{'`-- ' if upper else '|-- '}{wording.rule([(splits[parent], upper)])}"
        if node.split is None:
            line += (
                f" -> {prediction_text(model, node)}  [leaf {index}, {_count(node.n_rows, 'row')}]"
            )
        lines.append(line)
    return lines


def prediction_text(model: Model, node: Node) -> str:
    """What a node predicts, in a few words."""
    starts = model.starts()
    return "; ".join(
        _head_text(head, node.scores[starts[index] : starts[index + 1]], node.choices[index])
        for index, head in enumerate(model.heads)
    )


def _head_text(head: Head, scores: tuple[float, ...], choice: int) -> str:
    if isinstance(head, ClassHead):
        return f"{label_text(head.labels[choice])} ({scores[choice]:.1%})"
    if isinstance(head, TreatmentHead):
        return f"{label_text(head.labels[choice])} (outcome {scores[choice]:.4g})"
    if isinstance(head, SurvivalHead):
        expected = f", expected time {scores[1]:.4g}" if head.has_curve else ""
        return f"hazard {scores[0]:.3g}{expected}"
    return f"{scores[0]:.{max(5, len(str(int(abs(scores[0])))) + 1)}g}"


def _count(count: int, one: str, many: str | None = None) -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def _printable(line: str) -> str:
    """Users' text must not break the layout, or steer a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in line)
