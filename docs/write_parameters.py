"""Write parameters.md from the learners' declarations. A test fails if the two differ."""

import re
from pathlib import Path

from duckopt.catalog.storage import learner_classes
from duckopt.learners.parameters.declaration import declared

PAGE = Path(__file__).with_name("parameters.md")
INTRODUCTION = """# Parameters

`docs/write_parameters.py` writes this page from the code. Every parameter has the same name in
Python, SQL and dbt, and on the command line with dashes. Outside Python, lists and mappings are
JSON. [Optimal trees](optimal-trees.md#naming-features) defines FeatureSets.
"""


def short_names(names, everyone):
    """Learners in a few words. Siblings that all have a parameter share one name."""
    if len(names) == len(everyone):
        return "all"

    def stem(name):
        return re.sub("(Classifier|Regressor|Learner|Minimizer|Maximizer)$", "", name)

    def shorten(name):
        is_shared = all(other in names for other in everyone if stem(other) == stem(name))
        short = (stem(name) if is_shared else name).removeprefix("OptimalTree")
        return short or "Classifier, Regressor"

    return ", ".join(dict.fromkeys(map(shorten, names)))


def section(title, classes, skipped=()):
    """A table of the parameters of some learners, with a row per different declaration."""
    owners = {}
    for name, cls in classes.items():
        for one in declared(cls):
            cells = (f"`{one.name}`", f"`{one.default!r}`", one.kind.description, one.doc)
            if one.name not in skipped:
                owners.setdefault(cells, []).append(name)
    rows = [
        (cells[0], short_names(names, classes), *cells[1:])
        for cells, names in sorted(owners.items(), key=lambda item: item[0][0].lower())
    ]
    lines = [
        f"## {title}",
        "",
        "| Parameter | Learners | Default | Takes | Meaning |",
        "|---" * 5 + "|",
    ]
    return "\n".join([*lines, *(f"| {' | '.join(row)} |" for row in rows), ""])


def page():
    """The parameters of all learners, of the optimal trees, and of the rest."""
    classes = learner_classes()
    names = [{one.name for one in declared(cls)} for cls in classes.values()]
    common = set.intersection(*names) - {"max_depth"}
    optimal = {name: cls for name, cls in classes.items() if cls.family == "optimal"}
    greedy = {name: cls for name, cls in classes.items() if name not in optimal}
    sections = [
        section("Every learner", classes, set.union(*names) - common),
        section("Optimal trees", optimal, common),
        section("CART, forests and boosting", greedy, common),
    ]
    return "\n".join([INTRODUCTION, *sections])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
