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

# A contribution's key is its largest product with one of these. Only a positive key is a reason,
# and the largest ranks first.
RANKINGS = {"largest": (1, -1), "raising": (1,), "lowering": (-1,)}
_DEFAULT_ENSEMBLE_REASONS = 5
_MAX_REASONS = 100
_PLACEHOLDER = "{condition}"
# Each round of picking the next best nests three queries. Past this many, all pairs are compared.
_MAX_ROUNDS = 10


@dataclass(frozen=True)
class Request:
    """The options of `explain`."""

    output: str | None = None
    n_reasons: int | None = None
    wording: Mapping[str, str] | None = None
    rank: str = "largest"
    prefix: str = ""


class Lookup(ABC):
    """Rows, and the lookups by leaf and by position that reasons need besides arithmetic."""

    rows: Algebra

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
        default = min(most, _DEFAULT_ENSEMBLE_REASONS) if model.is_ensemble else most
        self._count = request.n_reasons or max(default, 1)
        is_one_sided = len(self._signs) == 1
        self._has_rest = request.n_reasons is not None or model.is_ensemble or is_one_sided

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
        columns = {"rule": {leaf: wording.rule(paths[leaf]) for leaf in tree.leaves()}}
        if not model.is_lookup:
            return columns
        rows = {leaf: self._leaf_values(leaf, paths[leaf]) for leaf in tree.leaves()}
        names = enumerate(self.names())
        return columns | {name: {leaf: row[i] for leaf, row in rows.items()} for i, name in names}

    def _leaf_values(self, leaf: int, steps: Sequence[Step]) -> list[Any]:
        model, node = self.model, self.model.trees[0].nodes[leaf]
        own = node.choices[self._head] if len(self._quantities) > 1 else 0
        quantity, added = self._quantities[own], self._added[own][0][leaf]
        base = base_value(model, quantity)
        value = quantity.of(model.base) + quantity.of(node.scores) / model.divisor
        keys = {one: max(sign * part for sign in self._signs) for one, part in added.items()}
        ranked = sorted((one for one in keys if keys[one] > 0), key=lambda one: (-keys[one], one))
        ranked = ranked[: self._count]
        is_complete = len(ranked) == sum(map(bool, added.values()))
        values, reached = [quantity.name, value, base], base
        for feature in ranked:
            # The last one takes up the rounding, so that adding in order arrives at the value.
            part = value - reached if is_complete and feature == ranked[-1] else added[feature]
            reached += part
            tests = [step for step in steps if feature in tested_features(step[0])]
            condition = Wording(model.features).rule(tests)
            values += [self._words(feature, condition), model.features[feature].name, part]
        values += [None, None, 0.0] * (self._count - len(ranked))
        return values + [0.0 if is_complete else value - reached] * self._has_rest

    def _words(self, feature: int, condition: str) -> str:
        wording = self.request.wording or {}
        words = wording.get(self.model.features[feature].name, _PLACEHOLDER)
        return words.replace(_PLACEHOLDER, condition)

    def contributions(self, lookup: Lookup, chosen: Vector | None = None) -> list[Vector]:
        """What each of the model's used features adds to a row's explained value."""
        chosen = self._chosen(lookup) if chosen is None else chosen
        zero, contributions = lookup.rows.number(0), []
        for feature in self._features:
            values = []
            for quantity, tables in zip(self._quantities, self._tables, strict=True):
                parts = [lookup.by_leaf(tree, table) for tree, table in tables[feature].items()]
                parts += self._linear_parts(lookup, quantity, feature)
                values.append(total(parts or [zero]))
            contributions.append(_select(lookup.rows, chosen, values))
        return contributions

    def _chosen(self, lookup: Lookup) -> Vector:
        """The position of the quantity that each row explains."""
        if len(self._quantities) == 1:
            return lookup.rows.number(0)
        return lookup.rows.keep([lookup.choice(self._head)])[0]

    def compute(self, lookup: Lookup, known: list[Vector] | None = None) -> dict[str, Vector]:
        """The columns that depend on more than a leaf: those of an ensemble or of linear leaves.

        `known` are the `contributions`, if they were computed elsewhere.
        """
        if self.model.is_lookup:
            return {}
        rows, zero, chosen = lookup.rows, lookup.rows.number(0), self._chosen(lookup)
        parts = rows.keep(self.contributions(lookup, chosen) if known is None else known)
        added, ranked = dict(zip(self._features, parts, strict=True)), self._rank(rows, parts)
        bases = [rows.number(base_value(self.model, quantity)) for quantity in self._quantities]
        base = _select(rows, chosen, bases)
        outputs = dict(enumerate(quantity.name for quantity in self._quantities))
        values = [lookup.by_position(chosen, outputs), total([base, *parts]), base]
        names = {one: self.model.features[one].name for one in self._features}
        words = {one: self._words(one, name) for one, name in names.items()}
        for feature in ranked + [rows.number(-1)] * (self._count - len(ranked)):
            part = rows.cases([(feature == one, value) for one, value in added.items()], zero)
            values += [lookup.by_position(feature, words), lookup.by_position(feature, names), part]
        if self._has_rest:
            rest = [rows.cases([(f == one, zero) for f in ranked], v) for one, v in added.items()]
            values.append(total(rest or [zero]))
        return dict(zip(self.names(), values, strict=True))

    @cached_property
    def _tables(self) -> list[dict[int, dict[int, Array]]]:
        """Per quantity, by feature and by tree that uses it: what it has added at each node."""
        tables: list[dict[int, dict[int, Array]]] = []
        for by_tree in self._added:
            tables.append({feature: {} for feature in self._features})
            for tree, nodes in enumerate(by_tree):
                for feature in {feature for node in nodes for feature in node}:
                    table = np.array([node.get(feature, 0.0) for node in nodes])
                    tables[-1][feature] |= {tree: table} if table.any() else {}
        return tables

    def _linear_parts(self, lookup: Lookup, quantity: Quantity, feature: int) -> list[Vector]:
        """Each slope times how far the row is from the value that stands in for a missing one."""
        rows, zero, parts = lookup.rows, lookup.rows.number(0), []
        for index, term in enumerate(self.model.inputs):
            if term.feature != feature:
                continue
            nodes = self.model.trees[0].nodes
            slopes = [quantity.of(tuple(row[index] for row in node.slopes)) for node in nodes]
            distance = input_value(rows, term) - rows.number(term.fill)
            if term.level is None:
                distance = rows.cases([(rows.is_missing(feature), zero)], distance)
            slope = lookup.by_leaf(0, np.array(slopes))
            parts.append(rows.cases([(slope != 0, slope * distance)], zero))
        return parts

    def _rank(self, rows: Algebra, parts: list[Vector]) -> list[Vector]:
        """Per rank, its feature or -1. Ties go to the first feature."""
        zero, none, count = rows.number(0), rows.number(-1), min(self._count, len(parts))
        keys = [rows.greatest([part * sign for sign in self._signs]) for part in parts]
        keys = rows.keep([rows.cases([(key > zero, key)], zero) for key in keys]) if keys else []
        features = list(map(rows.number, self._features))
        if count > _MAX_ROUNDS:
            places = rows.keep([_place(rows, keys, index) for index in range(len(keys))])
            pairs = list(zip(places, features, strict=True))
            ranks = [[(place == rank, one) for place, one in pairs] for rank in range(count)]
            return rows.keep([rows.cases(branches, none) for branches in ranks])
        ranked: list[Vector] = []
        for _ in range(count):
            if ranked:
                pairs = list(zip(keys, features, strict=True))
                keys = rows.keep([rows.cases([(ranked[-1] == f, zero)], key) for key, f in pairs])
            [best] = rows.keep([rows.greatest(keys)])
            branches = [(key >= best, one) for key, one in zip(keys, features, strict=True)]
            ranked += rows.keep([rows.cases([(best <= zero, none), *branches], none)])
        return ranked


def _place(rows: Algebra, keys: list[Vector], index: int) -> Vector:
    """How many keys rank before one, or -1 if it is no reason."""
    key, zero, one = keys[index], rows.number(0), rows.number(1)
    before = [other >= key if at < index else other > key for at, other in enumerate(keys)]
    count = total([rows.cases([(is_before, one)], zero) for is_before in before])
    return rows.cases([(key > zero, count)], rows.number(-1))


def _select(rows: Algebra, position: Vector, values: list[Vector]) -> Vector:
    """Each row's value at its own position."""
    return rows.cases([(position == i, value) for i, value in enumerate(values[:-1])], values[-1])


def _check(model: Model, request: Request) -> None:
    count, wording = request.n_reasons, request.wording
    if count is not None and (type(count) is not int or not 1 <= count <= _MAX_REASONS):
        raise DuckoptError(
            f"n_reasons must be a whole number from 1 to {_MAX_REASONS}, but is {count!r}."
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
