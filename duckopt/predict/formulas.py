"""What a model computes, written once for both Ibis and NumPy.

Both run the same operations in the same order, so they agree on every comparison and every tie.
"""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from duckopt.model.heads import Head
from duckopt.model.model import Model
from duckopt.model.schema import Input, Level
from duckopt.model.splits import Hyperplane, MissingOnly, Split, Subset
from duckopt.model.tree import Node

# A column of an Ibis table, or a NumPy array with a value per row.
Vector = Any


class Algebra(ABC):
    """The rows to score. A test on a missing value is not true; in SQL it may be NULL."""

    @abstractmethod
    def number(self, value: float) -> Vector:
        """A constant double."""

    @abstractmethod
    def value(self, feature: int) -> Vector:
        """A feature as a double."""

    @abstractmethod
    def is_missing(self, feature: int) -> Vector:
        """Whether a feature is NULL or NaN."""

    @abstractmethod
    def is_in(self, feature: int, levels: Sequence[Level]) -> Vector:
        """Whether a feature has one of these values."""

    @abstractmethod
    def compare(self, feature: int, threshold: float, upper: bool) -> Vector:
        """Whether a feature is above a threshold (`upper`), or at most that."""

    @abstractmethod
    def exceeds(self, value: Vector, threshold: float) -> Vector:
        """Whether a computed number, which may be NaN, is above a threshold."""

    @abstractmethod
    def cases(self, branches: Sequence[tuple[Vector, Vector]], default: Vector) -> Vector:
        """The result of the first true condition."""

    @abstractmethod
    def exp(self, value: Vector) -> Vector:
        """The exponential."""

    @abstractmethod
    def greatest(self, values: Sequence[Vector]) -> Vector:
        """The largest, row by row."""

    def add_trees(self, parts: Sequence[Vector]) -> Vector:
        """The `total` of what a model's trees add, of which there may be thousands."""
        return total(parts)

    def keep(self, values: list[Vector]) -> list[Vector]:
        """Values that will be read several times, in a form that SQL computes only once."""
        return values


def total(
    terms: Sequence[Vector], add: Callable[[Vector, Vector], Vector] = operator.add
) -> Vector:
    """A pairwise sum, since databases limit how deep an expression may nest."""
    while len(terms) > 1:
        terms = [*map(add, terms[::2], terms[1::2]), *terms[len(terms) & ~1 :]]
    return terms[0]


def input_value(rows: Algebra, term: Input) -> Vector:
    """A formula's input, which is missing if its number is."""
    if term.level is None:
        return rows.value(term.feature)
    return rows.cases([(rows.is_in(term.feature, [term.level]), rows.number(1))], rows.number(0))


def projection(rows: Algebra, plane: Hyperplane) -> Vector:
    """The weighted sum that a hyperplane compares."""
    pairs = zip(plane.inputs, plane.weights, strict=True)
    return total([rows.number(weight) * input_value(rows, term) for term, weight in pairs])


def departs(rows: Algebra, split: Split) -> Vector:
    """Whether a row departs from a split's default direction, which missing values take."""
    own = _departs_without_surrogates(rows, split)
    if isinstance(split, (Hyperplane, MissingOnly)) or not split.surrogates:
        return own
    undecided = rows.is_missing(split.feature)
    for surrogate in split.surrogates:
        other, is_missing = surrogate.split, rows.is_missing(surrogate.split.feature)
        passes = _departs_without_surrogates(rows, other)
        if (other.missing_upper != split.missing_upper) != surrogate.is_reversed:
            passes = ~is_missing & ~passes
        own, undecided = own | (undecided & passes), undecided & is_missing
    return own


def _departs_without_surrogates(rows: Algebra, split: Split) -> Vector:
    upper = not split.missing_upper
    if isinstance(split, Subset):
        return rows.is_in(split.feature, split.levels)
    if isinstance(split, MissingOnly):
        present = ~rows.is_missing(split.feature)
        return present & ~rows.is_in(split.feature, split.codes) if split.codes else present
    if isinstance(split, Hyperplane):
        value = projection(rows, split)
        return rows.exceeds(value, split.value) if upper else value <= rows.number(split.value)
    passes = rows.compare(split.feature, split.value, upper)
    if not split.exceptions:
        return passes
    if joining := [code for code in split.exceptions if (code > split.value) != upper]:
        passes = passes | rows.is_in(split.feature, joining)
    if leaving := [code for code in split.exceptions if (code > split.value) == upper]:
        passes = passes & ~rows.is_in(split.feature, leaving)
    return passes


def leaf_score(rows: Algebra, model: Model, leaf: Node, score: int) -> Vector:
    """One of a leaf's scores: a constant, or a linear formula."""
    terms = [rows.number(leaf.scores[score])]
    for term, slope in zip(model.inputs, leaf.slopes[score] if leaf.slopes else (), strict=False):
        if slope:
            value = input_value(rows, term)
            if term.level is None:
                value = rows.cases([(rows.is_missing(term.feature), rows.number(term.fill))], value)
            terms.append(rows.number(slope) * value)
    return total(terms)


def combine(rows: Algebra, model: Model, score: int, parts: Sequence[Vector]) -> Vector:
    """One of a model's scores, from what each of its trees adds."""
    value = rows.add_trees(parts) if parts else rows.number(0)
    if model.divisor != 1:
        value = value / rows.number(model.divisor)
    return rows.number(model.base[score]) + value if model.base else value


def _keeper(rows: Algebra, head: Head) -> Callable[[list[Vector]], list[Vector]]:
    """`keep`, but for two labels, whose values are read so few times that copies are shorter."""
    return rows.keep if len(head.labels) > 2 else list


def link(rows: Algebra, head: Head, scores: list[Vector]) -> list[Vector]:
    """A head's scores on the scale of its output columns."""
    if head.link == "exp":
        return [rows.exp(scores[0])]
    if head.link == "identity":
        return scores
    if head.link == "logistic":
        scores = [rows.number(0), scores[0]]
    keep = _keeper(rows, head)
    [top] = keep([rows.greatest(scores)])
    # Postgres raises an error where a result would round to zero.
    odds = keep([rows.exp(rows.greatest([one - top, rows.number(-700)])) for one in scores])
    [whole] = keep([total(odds)])
    return [one / whole for one in odds]


def choose(rows: Algebra, head: Head, scores: list[Vector], options: Sequence[Vector]) -> Vector:
    """The option of the best class or treatment, given the head's scores before the link."""
    keep = _keeper(rows, head)
    if head.costs:
        shares = keep(link(rows, head, scores))
        terms = [zip(costs, shares, strict=True) for costs in zip(*head.costs, strict=True)]
        scores = keep([total([rows.number(-cost) * p for cost, p in own]) for own in terms])
    elif head.link == "logistic":
        return rows.cases([(scores[0] > rows.number(0), options[1])], options[0])
    elif not head.maximize:
        scores = [-score for score in scores]
    if len(scores) == 1:
        return options[0]
    [best] = keep([rows.greatest(scores)])
    branches = [(score >= best, option) for score, option in zip(scores, options, strict=True)]
    return rows.cases(branches[:-1], options[-1])


def outputs(
    rows: Algebra,
    model: Model,
    wanted: Sequence[tuple[int, int | None]],
    scores: Mapping[int, list[Vector]],
    options: Callable[[Head], Sequence[Vector]],
) -> list[Vector]:
    """Per head and score, its output, from raw scores by head. None is the head's chosen option."""
    linked = cache(lambda head: link(rows, model.heads[head], scores[head]))
    return [
        choose(rows, model.heads[head], scores[head], options(model.heads[head]))
        if score is None
        else linked(head)[score]
        for head, score in wanted
    ]


def refusals(rows: Algebra, model: Model) -> list[tuple[Vector, str]]:
    """The rows that the model was told not to score, each kind with its message."""
    checks = []
    strict = any(one.refuses_missing or one.refuses_unknown for one in model.features)
    for index in model.used_features() if strict else ():
        feature = model.features[index]
        if feature.refuses_missing:
            reason = "a missing value, and its missingdatamode is 'none'"
            checks.append((rows.is_missing(index), f"Column {feature.name!r} has {reason}."))
        if feature.refuses_unknown and feature.levels:
            reason = "a level not seen in training, which its parameters do not treat as missing"
            is_new = ~rows.is_missing(index) & ~rows.is_in(index, feature.levels)
            checks.append((is_new, f"Column {feature.name!r} has {reason}."))
    return checks
