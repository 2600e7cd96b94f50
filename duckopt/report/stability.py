"""What the near-best trees have in common, and how they differ."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from msgspec.structs import replace

from duckopt.errors import DuckoptError
from duckopt.fit.finalize.pruning import objective
from duckopt.model.model import Model
from duckopt.model.splits import Split
from duckopt.model.tree import Tree
from duckopt.predict.conditions import tested_features
from duckopt.report.phrases import counted, percent, split_text
from duckopt.report.terminal import for_stdout
from duckopt.report.text import TextColumn, table_lines

_SHOWN = 12
_TEXT, _COUNT, _SHARE = pa.string(), pa.int64(), pa.float64()
_FEATURES = {"feature": _TEXT, "n_trees": _COUNT, "share": _SHARE, "root_share": _SHARE}
_SPLITS = {"split": _TEXT, "n_trees": _COUNT, "share": _SHARE, "in_model": pa.bool_()}


@dataclass(frozen=True, repr=False)
class Stability:
    """Arrow tables over `n_trees` trees, and the next best trees as fitted learners."""

    n_trees: int
    features: pa.Table
    splits: pa.Table
    alternatives: list[Any]

    def __repr__(self) -> str:
        features, splits = self.features[:_SHOWN].to_pydict(), self.splits[:_SHOWN].to_pydict()
        others = self.alternatives
        tables = [
            [
                TextColumn("feature", features["feature"], is_number=False),
                TextColumn("trees", list(map(percent, features["share"]))),
                TextColumn("at the root", list(map(percent, features["root_share"]))),
            ],
            [
                TextColumn("split", splits["split"], is_number=False),
                TextColumn("trees", list(map(percent, splits["share"]))),
                TextColumn("in the model", ["yes" if one else "no" for one in splits["in_model"]]),
            ],
            [
                TextColumn("alternative", list(map(str, range(len(others))))),
                TextColumn("objective", [f"{one.objective_:.4g}" for one in others]),
                TextColumn("leaves", [str(one.get_n_leaves()) for one in others]),
            ],
        ]
        parts = ["\n".join(table_lines(table)) for table in tables if table[0].cells]
        return for_stdout("\n\n".join([f"Among {counted(self.n_trees, 'tree')}", *parts]))


def measure_stability(model: Model, tolerance: float, adopt: Callable[[Model], Any]) -> Stability:
    """Count over an ensemble's trees, or those within `tolerance` of a single tree's objective."""
    if not isinstance(tolerance, int | float) or not tolerance >= 0:
        raise DuckoptError(f"tolerance must be a number of at least 0, but is {tolerance!r}.")
    others = [_alternative(model, tree) for tree in model.alternatives]
    near = [one for one in others if one.summary.objective <= model.summary.objective + tolerance]
    trees = [*model.trees, *(one.trees[0] for one in near)]
    used, roots, splits = Counter[str](), Counter[str](), Counter[str]()
    own: set[str] = set()
    for index, tree in enumerate(trees):
        by_node = dict(tree.splits())
        used.update(_names(model, list(by_node.values())))
        roots.update(_names(model, list(by_node.values())[:1]))
        texts = list(dict.fromkeys(split_text(model, split) for split in by_node.values()))
        splits.update(texts)
        own.update(texts if index < len(model.trees) else ())
    size = len(trees)
    return Stability(
        size,
        _table(_FEATURES, [(one, n, n / size, roots[one] / size) for one, n in used.most_common()]),
        _table(_SPLITS, [(one, n, n / size, one in own) for one, n in splits.most_common()]),
        [adopt(one) for one in others],
    )


def _alternative(model: Model, tree: Tree) -> Model:
    change = objective(tree, model.summary.cp) - objective(model.trees[0], model.summary.cp)
    summary = model.summary.of_other_tree(model.summary.objective + change)
    return replace(model, trees=(tree,), alternatives=(), summary=summary)


def _names(model: Model, splits: Sequence[Split]) -> list[str]:
    features = dict.fromkeys(index for split in splits for index in tested_features(split))
    return [model.features[index].name for index in features]


def _table(types: dict[str, Any], rows: list[tuple[Any, ...]]) -> pa.Table:
    records = [dict(zip(types, row, strict=True)) for row in rows]
    return pa.Table.from_pylist(records, pa.schema(types))
