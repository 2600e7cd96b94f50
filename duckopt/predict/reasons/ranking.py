"""Each row's ranked reasons. What depends on the row is written once for both Ibis and NumPy."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from duckopt.errors import DuckoptError, unknown
from duckopt.model.model import Model
from duckopt.predict.arrays.rows import Array
from duckopt.predict.conditions import SqlWording, Step, Wording, steps_to, tested_features
from duckopt.predict.formulas import Algebra, Vector, input_value, total
from duckopt.predict.reasons.attribution import (
    Quantity,
    base_value,
    columns_to_explain,
    path_contributions,
    quantity_of,
)

# A contribution's key is its largest product with one of these. The largest key ranks first.
RANKINGS = {"largest": (1, -1), "raising": (1,), "lowering": (-1,)}
_ENSEMBLE_REASONS = 5
_MOST_REASONS = 100
_PLACEHOLDER = "{condition}"
# The key of a feature that added nothing, or that already has its rank.
_SPENT = -1e308


@dataclass(frozen=True)
class Request:
    """The options of `explain`."""

    output: str | None = None
    n_reasons: int | None = None
    wording: Mapping[str, str] | None = None
    rank: str = "largest"
    prefix: str = ""


class Sheet(ABC):
    """Rows, with named columns that are computed once and read many times."""

    rows: Algebra

    @abstractmethod
    def __getitem__(self, name: str) -> Vector:
        """A column that was put."""

    @abstractmethod
    def put(self, columns: Mapping[str, Vector]) -> None:
        """Add columns. Other values built so far cannot be used after this."""

    @abstractmethod
    def by_leaf(self, tree: int, values: Array) -> Vector:
        """The value of each row's leaf, given one per node."""

    @abstractmethod
    def by_position(self, position: Vector, values: Mapping[int, str | None]) -> Vector:
        """The text that a whole number stands for."""

    @abstractmethod
    def choice(self, head: int) -> Vector:
        """The position of each row's class or treatment."""


class Reasons:
    """The columns that explain a model's predictions."""

    def __init__(self, model: Model, request: Request) -> None:
        self.model, self.request = model, request
        _check(model, request)
        columns = columns_to_explain(model, request.output)
        self._head, self._signs = columns[0].head, RANKINGS[request.rank]
        self._quantities = [quantity_of(model, column) for column in columns]
        self._features = model.used_features()
        most = max(map(len, self._added[0][0])) if model.is_lookup else len(self._features)
        default = min(most, _ENSEMBLE_REASONS) if model.is_ensemble else most
        self._count = request.n_reasons or max(default, 1)
        self._has_rest = request.n_reasons is not None or model.is_ensemble

    @cached_property
    def _added(self) -> list[list[list[dict[int, float]]]]:
        """Per quantity, tree and node: what each feature has added."""
        model = self.model
        return [[path_contributions(model, t, q) for t in model.trees] for q in self._quantities]

    def names(self) -> list[str]:
        """The columns but `rule`, without the prefix."""
        names = ["explained_output", "explained_value", "base_value"]
        for rank in range(1, self._count + 1):
            names += [f"reason_{rank}", f"reason_{rank}_feature", f"reason_{rank}_contribution"]
        return names + ["other_contribution"] * self._has_rest

    def added_names(self) -> list[str]:
        """The columns that follow the model's outputs."""
        names = ["rule"] * (not self.model.is_ensemble) + self.names()
        return [self.request.prefix + name for name in names]

    def constants(self) -> dict[str, dict[int, Any]]:
        """By name and then by leaf, the columns that depend only on a single tree's leaf."""
        model, tree = self.model, self.model.trees[0]
        if model.is_ensemble:
            return {}
        paths, wording = steps_to(tree), SqlWording(model.features)
        found = {"rule": {leaf: wording.rule(paths[leaf]) for leaf in tree.leaves()}}
        if not model.is_lookup:
            return found
        rows = {leaf: self._leaf_values(leaf, paths[leaf]) for leaf in tree.leaves()}
        names = enumerate(self.names())
        return found | {name: {leaf: row[i] for leaf, row in rows.items()} for i, name in names}

    def _leaf_values(self, leaf: int, steps: Sequence[Step]) -> list[Any]:
        model, node = self.model, self.model.trees[0].nodes[leaf]
        own = node.choices[self._head] if len(self._quantities) > 1 else 0
        quantity, added = self._quantities[own], self._added[own][0][leaf]
        base = base_value(model, quantity)
        value = quantity.of(model.base) + quantity.of(node.scores) / model.divisor
        keys = {
            one: max(sign * part for sign in self._signs) for one, part in added.items() if part
        }
        ranked = sorted(keys, key=lambda one: (-keys[one], one))
        values, reached = [quantity.name, value, base], base
        for feature in ranked[: self._count]:
            # The last one takes up the rounding, so that adding in order arrives at the value.
            part = value - reached if feature == ranked[-1] else added[feature]
            reached += part
            tests = [step for step in steps if feature in tested_features(step[0])]
            condition = Wording(model.features).rule(tests)
            values += [self._words(feature, condition), model.features[feature].name, part]
        values += [None, None, 0.0] * (self._count - len(ranked))
        return values + [value - reached if len(ranked) > self._count else 0.0] * self._has_rest

    def _words(self, feature: int, condition: str) -> str:
        wording = self.request.wording or {}
        words = wording.get(self.model.features[feature].name, _PLACEHOLDER)
        return words.replace(_PLACEHOLDER, condition)

    def contributions(self, sheet: Sheet) -> list[Vector]:
        """What each of the model's used features adds to a row's explained value."""
        self._put_own(sheet)
        return [self._contribution(sheet, feature) for feature in self._features]

    def _put_own(self, sheet: Sheet) -> None:
        sheet.put({"own": sheet.choice(self._head) if len(self._quantities) > 1 else _zero(sheet)})

    def compute(self, sheet: Sheet, known: Sequence[Vector] | None = None) -> dict[str, Vector]:
        """The columns that depend on more than a leaf: those of an ensemble or of linear leaves.

        `known` are the `contributions`, if they were computed elsewhere.
        """
        if self.model.is_lookup:
            return {}
        parts = self.contributions(sheet) if known is None else known
        sheet.put({f"added_{one}": part for one, part in zip(self._features, parts, strict=True)})
        if known is not None:
            self._put_own(sheet)
        ranks = range(min(self._count, len(self._features)))
        for rank in ranks:
            self._pick(sheet, rank)
        rows, zero = sheet.rows, _zero(sheet)
        added = {one: sheet[f"added_{one}"] for one in self._features}
        base = self._own(sheet, [rows.number(base_value(self.model, q)) for q in self._quantities])
        outputs = dict(enumerate(quantity.name for quantity in self._quantities))
        values = [sheet.by_position(sheet["own"], outputs), total([base, *added.values()]), base]
        names = {one: self.model.features[one].name for one in self._features}
        words = {one: self._words(one, name) for one, name in names.items()}
        picks = [sheet[f"pick_{rank}"] for rank in ranks]
        for pick in picks + [rows.number(-1)] * (self._count - len(picks)):
            part = rows.cases([(pick == one, value) for one, value in added.items()], zero)
            values += [sheet.by_position(pick, words), sheet.by_position(pick, names), part]
        if self._has_rest:
            rest = [rows.cases([(p == one, zero) for p in picks], v) for one, v in added.items()]
            values.append(total(rest or [zero]))
        return dict(zip(self.names(), values, strict=True))

    def _own(self, sheet: Sheet, values: list[Vector]) -> Vector:
        """Of a value per quantity, the one that each row explains."""
        branches = [(sheet["own"] == index, value) for index, value in enumerate(values)]
        return sheet.rows.cases(branches[:-1], values[-1])

    @cached_property
    def _tables(self) -> list[dict[int, dict[int, Array]]]:
        """Per quantity, by feature and by tree that uses it: what it has added at each node."""
        found: list[dict[int, dict[int, Array]]] = []
        for by_tree in self._added:
            found.append({feature: {} for feature in self._features})
            for tree, nodes in enumerate(by_tree):
                for feature in {feature for node in nodes for feature in node}:
                    table = np.array([node.get(feature, 0.0) for node in nodes])
                    found[-1][feature] |= {tree: table} if table.any() else {}
        return found

    def _contribution(self, sheet: Sheet, feature: int) -> Vector:
        values = []
        for quantity, tables in zip(self._quantities, self._tables, strict=True):
            parts = [sheet.by_leaf(tree, table) for tree, table in tables[feature].items()]
            parts += self._linear_parts(sheet, quantity, feature)
            values.append(total(parts or [_zero(sheet)]))
        return self._own(sheet, values)

    def _linear_parts(self, sheet: Sheet, quantity: Quantity, feature: int) -> list[Vector]:
        """Each slope times how far the row is from the value that stands in for a missing one."""
        rows, parts = sheet.rows, []
        for index, term in enumerate(self.model.inputs):
            if term.feature != feature:
                continue
            nodes = self.model.trees[0].nodes
            slopes = [quantity.of(tuple(row[index] for row in node.slopes)) for node in nodes]
            distance = input_value(rows, term) - rows.number(term.fill)
            if term.level is None:
                distance = rows.cases([(rows.is_missing(feature), _zero(sheet))], distance)
            slope = sheet.by_leaf(0, np.array(slopes))
            parts.append(rows.cases([(slope != 0, slope * distance)], _zero(sheet)))
        return parts

    def _pick(self, sheet: Sheet, rank: int) -> None:
        """Put the feature of this rank, or -1. Ties go to the first feature."""
        rows = sheet.rows
        spent = rows.number(_SPENT)
        keys = {}
        for one in self._features:
            if rank:
                is_out, key = sheet[f"pick_{rank - 1}"] == one, sheet[f"key_{rank - 1}_{one}"]
            else:
                part = sheet[f"added_{one}"]
                is_out, key = part == 0, rows.greatest([part * sign for sign in self._signs])
            keys[f"key_{rank}_{one}"] = rows.cases([(is_out, spent)], key)
        sheet.put(keys)
        sheet.put({f"best_{rank}": rows.greatest([sheet[name] for name in keys])})
        best, none = sheet[f"best_{rank}"], rows.number(-1)
        pairs = zip(keys, self._features, strict=True)
        branches = [(sheet[name] >= best, rows.number(one)) for name, one in pairs]
        sheet.put({f"pick_{rank}": rows.cases([(best <= spent, none), *branches], none)})


def _zero(sheet: Sheet) -> Vector:
    return sheet.rows.number(0)


def _check(model: Model, request: Request) -> None:
    count, wording = request.n_reasons, request.wording
    if count is not None and (type(count) is not int or not 1 <= count <= _MOST_REASONS):
        raise DuckoptError(
            f"n_reasons must be a whole number from 1 to {_MOST_REASONS}, but is {count!r}."
        )
    if request.rank not in RANKINGS:
        raise unknown("rank", request.rank, RANKINGS)
    if wording is None:
        return
    if not isinstance(wording, Mapping) or not all(isinstance(v, str) for v in wording.values()):
        raise DuckoptError(f"wording must map features to text, but is {wording!r}.")
    names = [feature.name for feature in model.features]
    for name in wording:
        if name not in names:
            raise unknown("feature in wording:", name, names)
