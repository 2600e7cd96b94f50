"""Trees with every kind of split on every type of feature, and rows to send down them."""

import datetime as dt

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from duckopt.catalog.storage import from_model
from duckopt.model.heads import ClassHead, ValueHead
from duckopt.model.model import Model, Summary
from duckopt.model.schema import Feature, Input
from duckopt.model.splits import Hyperplane, MissingOnly, Subset, Surrogate, Threshold
from duckopt.model.tree import Node, Tree, assemble

HOSTILE = "</script><img src=x onerror=document.title='run'>"
LEVELS = ("", "<b>", "NULL", "a\\b", "don't", "{{ x }}", "&amp;", HOSTILE)
LABELS = (HOSTILE, "Yes", "yes")
FEATURES = (
    Feature("debt, %", "float"),
    Feature('a"b', "integer", levels=(-9, -8)),
    Feature("order", "text", "categoric", LEVELS),
    Feature("âge", "float32"),
    Feature(HOSTILE, "boolean", "categoric", (False, True)),
    Feature("day", "date"),
    Feature("moment", "timestamp"),
    Feature("big", "integer"),
)
_INPUTS = (Input(0, fill=0.4), Input(1, fill=3.0), Input(2, "<b>"))
_SECOND = 10**6


def random_rows(n_rows, seed=0):
    """Values fall on the trees' thresholds as often as between them."""
    draw = np.random.default_rng(seed)
    values = [
        pa.array([0.1, 0.2, 0.25, 0.3, 0.5, 0.7, 0.9, float("nan")]),
        pa.array([-9, -8, 0, 2, 3, 5, 8]),
        pa.array([*LEVELS, "unseen"]),
        pa.array([0.1, 0.2, 0.3, 0.5, 0.7], pa.float32()),
        pa.array([False, True]),
        pa.array([dt.date(1970, 1, day) for day in range(1, 6)]),
        pa.array([dt.datetime(1970, 1, 1, 0, 0, second) for second in range(1, 6)]),
        pa.array([2**53 + step for step in range(5)]),
    ]
    places = [
        pa.array(draw.integers(len(v), size=n_rows), mask=draw.random(n_rows) < 0.1) for v in values
    ]
    return pa.table({f.name: v.take(p) for f, v, p in zip(FEATURES, values, places, strict=True)})


def _random_split(draw):
    side, step = bool(draw.integers(2)), int(draw.integers(1, 4))
    share = [0.2, 0.3, 0.5][step - 1]
    options = [
        Threshold(0, share, side),
        Threshold(1, step, side, (-9,) if draw.integers(2) else ()),
        Subset(2, tuple(draw.permutation(LEVELS)[:step].tolist()), side),
        Threshold(3, share, side),
        Subset(4, (True,), side),
        Threshold(5, step, side),
        Threshold(6, step * _SECOND, side),
        Threshold(7, 2**53 + step, side),
        MissingOnly(1, side, (-8,)),
        Hyperplane(_INPUTS, (1.5, -0.1, 0.7), share, side, 2.0, (0.5, 0.3, 0.2)),
    ]
    surrogates = (Surrogate(options[2], True, 0.9), Surrogate(options[3], False, 0.8))
    options.append(replace(options[0], surrogates=surrogates, missing_upper=bool(step % 2)))
    options.append(replace(options[4], surrogates=(Surrogate(options[1], True, 0.7),)))
    return options[draw.integers(len(options))]


def random_learner(depth, seed=0, is_linear=False):
    """A classifier of `LABELS` or, if `is_linear`, a regressor with a formula in each leaf."""
    draw = np.random.default_rng(seed)

    def visit(level):
        shares, rows = draw.dirichlet([1, 1, 1]), 5 * 2 ** (depth - level)
        node = Node(n_rows=rows, weight=rows, scores=tuple(shares.tolist()))
        node = replace(node, choices=(int(shares.argmax()),), loss=0.4**level)
        if is_linear:
            slopes = (tuple(draw.normal(size=3).tolist()),) if level == depth else ()
            node = replace(node, scores=node.scores[:1], choices=(0,), slopes=slopes)
        return replace(node, split=_random_split(draw) if level < depth else None), (level + 1,) * 2

    tree = Tree(assemble(0, visit))
    name = "OptimalTreeRegressor" if is_linear else "OptimalTreeClassifier"
    head = ValueHead("y") if is_linear else ClassHead("y", "string", LABELS)
    summary = Summary("local_optimum", 0.5, tree.nodes[0].n_rows, {"y": ("y",)})
    inputs = _INPUTS if is_linear else ()
    return from_model(Model(1, name, {}, summary, FEATURES, (head,), (tree,), inputs=inputs))
