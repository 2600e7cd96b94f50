"""Write parameters.md from the learners' declarations. A test fails if the two differ."""

from pathlib import Path

from duckopt.learners.parameters import declared
from duckopt.learners.storage import learner_classes

PAGE = Path(__file__).with_name("parameters.md")
INTRODUCTION = """# Parameters

`docs/write_parameters.py` writes this page from the code. Every parameter has the same name in
Python, SQL and dbt, and on the command line with dashes. Lists and mappings are JSON outside Python.
[Optimal trees](optimal-trees.md#naming-features) defines FeatureSets.
"""


def title_of(names, classes):
    """A heading for a set of learners."""
    optimal = [name for name, cls in classes.items() if cls.family == "optimal"]
    if len(names) == len(classes):
        return "All learners"
    if list(names) == optimal:
        return "All optimal trees"
    return ", ".join(f"`{name}`" for name in names)


def page():
    """The parameters, grouped by the learners that declare them alike."""
    classes, owners = learner_classes(), {}
    for name, cls in classes.items():
        for one in declared(cls):
            cells = (f"`{one.name}`", f"`{one.default!r}`", one.kind.description, one.doc)
            owners.setdefault(cells, []).append(name)
    groups = {}
    for cells, names in owners.items():
        groups.setdefault(tuple(names), []).append(cells)
    lines = [INTRODUCTION]
    for names, rows in groups.items():
        lines += [f"## {title_of(names, classes)}", ""]
        lines += ["| Parameter | Default | Takes | Meaning |", "|---|---|---|---|"]
        lines += [f"| {' | '.join(cell.replace('|', '&#124;') for cell in row)} |" for row in rows]
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
