"""What the near-best trees have in common, and how they differ."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pyarrow as pa
from msgspec.structs import replace

from duckopt.errors import DuckoptError
from duckopt.fit.finalize.pruning import objective
from duckopt.model.model import Model
from duckopt.model.schema import TIMES
from duckopt.model.splits import Split, Threshold
from duckopt.model.tree import Tree
from duckopt.predict.conditions import tested_features
from duckopt.report.phrases import counted, percent, split_text
from duckopt.report.terminal import for_stdout
from duckopt.report.text import TextColumn, table_lines

if TYPE_CHECKING:
    from duckopt.fit.edit.sensitivity import Sensitivity

_SHOWN = 12
_TEXT, _COUNT, _SHARE = pa.string(), pa.int64(), pa.float64()
_FEATURES = {"feature": _TEXT, "n_trees": _COUNT, "share": _SHARE, "root_share": _SHARE}
_SPLITS = {"split": _TEXT, "n_trees": _COUNT, "share": _SHARE, "in_model": pa.bool_()}
_COSTS = {"feature": _TEXT, "cost": _SHARE, "n_leaves": _COUNT, "replaced_by": _TEXT}
_RANGES = {"node_id": _COUNT, "split": _TEXT, "low": _SHARE, "high": _SHARE, "range": _TEXT}


@dataclass(frozen=True, repr=False)
class Stability:
    """Arrow tables over `n_trees` trees, and the next best trees as fitted learners."""

    n_trees: int
    features: pa.Table
    splits: pa.Table
    alternatives: list[Any]
    # The rest are measured only on data. `without` has the best tree without each feature.
    without: dict[str, Any] = field(default_factory=dict)
    feature_costs: pa.Table | None = None
    thresholds: pa.Table | None = None
    resampled: pa.Table | None = None

    def __repr__(self) -> str:
        splits, others = self.splits[:_SHOWN].to_pydict(), self.alternatives
        tables = [
            _share_columns(self.features, "trees"),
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
        if self.feature_costs is not None and self.thresholds is not None:
            costs, ranges = self.feature_costs.to_pydict(), self.thresholds.to_pydict()
            tables += [
                [
                    TextColumn("without", costs["feature"], is_number=False),
                    TextColumn("objective", [f"{one:+.4f}" for one in costs["cost"]]),
                    TextColumn("new features", costs["replaced_by"], is_number=False),
                ],
                [
                    TextColumn("node", list(map(str, ranges["node_id"]))),
                    TextColumn("split", ranges["split"], is_number=False),
                    TextColumn("fits as well from", ranges["range"], is_number=False),
                ],
                _share_columns(self.resampled, "resamples"),
            ]
        parts = ["\n".join(table_lines(table)) for table in tables if table[0].cells]
        return for_stdout("\n\n".join([f"Among {counted(self.n_trees, 'tree')}", *parts]))


def _share_columns(table: pa.Table, title: str) -> list[TextColumn]:
    features = table[:_SHOWN].to_pydict()
    return [
        TextColumn("feature", features["feature"], is_number=False),
        TextColumn(title, list(map(percent, features["share"]))),
        TextColumn("at the root", list(map(percent, features["root_share"]))),
    ]


def measure_stability(
    model: Model,
    tolerance: float,
    adopt: Callable[[Model], Any],
    measured: "Sensitivity | None" = None,
) -> Stability:
    """Count over an ensemble's trees, or those within `tolerance` of a single tree's objective."""
    if not isinstance(tolerance, int | float) or not tolerance >= 0:
        raise DuckoptError(f"tolerance must be a number of at least 0, but is {tolerance!r}.")
    others = [_alternative(model, tree) for tree in model.alternatives]
    near = [one for one in others if one.summary.objective <= model.summary.objective + tolerance]
    trees = [*model.trees, *(one.trees[0] for one in near)]
    texts = [
        dict.fromkeys(split_text(model, split) for _, split in tree.splits()) for tree in trees
    ]
    own, size = set().union(*texts[: len(model.trees)]), len(trees)
    splits = Counter(text for by_tree in texts for text in by_tree).most_common()
    return Stability(
        size,
        _feature_shares(model, trees),
        _table(_SPLITS, [(one, n, n / size, one in own) for one, n in splits]),
        [adopt(one) for one in others],
        **({} if measured is None else _measured_parts(model, measured, adopt)),
    )


def _feature_shares(model: Model, trees: Sequence[Tree]) -> pa.Table:
    used, roots, size = Counter[str](), Counter[str](), len(trees)
    for tree in trees:
        splits = [split for _, split in tree.splits()]
        used.update(_names(model, splits))
        roots.update(_names(model, splits[:1]))
    rows = [(one, n, n / size, roots[one] / size) for one, n in used.most_common()]
    return _table(_FEATURES, rows)


def _measured_parts(
    model: Model, measured: "Sensitivity", adopt: Callable[[Model], Any]
) -> dict[str, Any]:
    [tree], costs, ranges = model.trees, [], []
    own = _names(model, [split for _, split in tree.splits()])
    without = {model.features[index].name: one for index, one in measured.without.items()}
    for (name, other), cost in zip(without.items(), measured.costs.values(), strict=True):
        used = _names(model, [split for _, split in other.trees[0].splits()])
        new = ", ".join(one for one in used if one not in own)
        costs.append((name, cost, len(other.trees[0].leaves()), new))
    for index, split in tree.splits():
        if isinstance(split, Threshold):
            feature, ends = model.features[split.feature], measured.ranges[index]
            texts = map(feature.time_text if feature.type in TIMES else "{:.6g}".format, ends)
            ranges.append((index, split_text(model, split), *map(float, ends), " to ".join(texts)))
    return {
        "without": {name: adopt(one) for name, one in without.items()},
        "feature_costs": _table(_COSTS, sorted(costs, key=lambda row: -row[1])),
        "thresholds": _table(_RANGES, ranges),
        "resampled": _feature_shares(model, measured.resampled),
    }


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
