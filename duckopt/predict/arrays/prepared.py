"""A model's outputs for rows in memory. Tests hold them equal to the SQL."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from duckopt.errors import DuckoptError
from duckopt.model.heads import LabelledHead
from duckopt.model.model import Model
from duckopt.model.schema import NUMBERS
from duckopt.predict import formulas
from duckopt.predict.arrays.linear_forms import LinearForms, leaf_terms
from duckopt.predict.arrays.one_row import OneRow
from duckopt.predict.arrays.rows import Array, ArrayRows, find_leaves, label_array
from duckopt.predict.arrays.traversal import COMPILED_ROWS, COMPILED_STEPS, Walk, is_walkable
from duckopt.predict.formulas import Algebra, Vector


class PreparedModel:
    """What scoring needs of a model, each part prepared when it is first used."""

    def __init__(self, model: Model) -> None:
        self._model, self._starts = model, model.starts()
        self.is_numeric = all(feature.type in NUMBERS for feature in model.features)
        self._is_strict = any(one.refuses_missing or one.refuses_unknown for one in model.features)
        self._labels = [
            label_array(h) if isinstance(h, LabelledHead) else None for h in model.heads
        ]

    @staticmethod
    def of(model: Model) -> "PreparedModel":
        """The one that is kept with a model."""
        kept: dict[str, PreparedModel] = vars(model)
        return kept.get("prepared") or kept.setdefault("prepared", PreparedModel(model))

    @cached_property
    def used_features(self) -> list[int]:
        """The features that scoring reads."""
        return self._model.used_features()

    def leaves(self, rows: ArrayRows) -> Array:
        """Each row's leaf in a single tree."""
        self._check(rows)
        return self._leaves(rows).astype(np.int64, copy=False)

    def outputs(
        self, rows: ArrayRows, wanted: Sequence[tuple[int, int | None]], as_labels: bool = True
    ) -> list[Array]:
        """Per head and score, its column. A score of None stands for the head's choice."""
        self._check(rows)
        model, starts = self._model, self._starts
        if model.is_lookup:
            leaves = self._leaves(rows)
            return [
                (self._chosen[head] if as_labels else self._choices[head]).take(leaves)
                if score is None
                else self._scores[starts[head] + score].take(leaves)
                for head, score in wanted
            ]
        algebra = OneRow(rows) if rows.n_rows == 1 else rows
        raw = self.raw_scores(rows, algebra)
        linked: dict[int, list[Vector]] = {}
        found = []
        for head, score in wanted:
            own, labels = raw[starts[head] : starts[head + 1]], self._labels[head]
            if score is None:
                assert labels is not None
                chosen = formulas.choose(algebra, model.heads[head], own, range(len(labels)))
                chosen = _column(chosen, rows.n_rows)
                found.append(labels.take(chosen) if as_labels else chosen)
            else:
                linked[head] = linked.get(head) or formulas.link(algebra, model.heads[head], own)
                found.append(_column(linked[head][score], rows.n_rows))
        return found

    def raw_scores(self, rows: ArrayRows, algebra: Algebra) -> list[Vector]:
        """The scores before any link, of a model whose leaves do not simply hold its outputs."""
        model = self._model
        sums = self._sums(rows) if model.is_ensemble else self._formulas(rows, algebra)
        return [formulas.combine(algebra, model, score, [one]) for score, one in enumerate(sums)]

    def leaves_by_tree(self, rows: ArrayRows) -> Array:
        """(tree, row): each row's leaf in each tree."""
        if self._walk is None or not self._walk.takes(rows):
            return np.array([find_leaves(tree, rows) for tree in self._model.trees])
        leaves = self._walk.by_piece(rows, lambda found, _: found)
        return np.asarray(np.subtract(leaves, self._walk.roots[:, None], dtype=np.intp))

    def _check(self, rows: ArrayRows) -> None:
        for refused, message in formulas.refusals(rows, self._model) if self._is_strict else ():
            if refused.any():
                raise DuckoptError(message)

    @cached_property
    def _walk(self) -> Walk | None:
        splits = {node.split for tree in self._model.trees for node in tree.nodes}
        return Walk(self._model) if all(map(is_walkable, filter(None, splits))) else None

    @cached_property
    def _scores(self) -> Array:
        """(score of its tree, node of any tree)."""
        scores = [node.scores for tree in self._model.trees for node in tree.nodes]
        width = max(len(tree.nodes[0].scores) for tree in self._model.trees)
        return np.array([one + (0.0,) * (width - len(one)) for one in scores]).T.copy()

    @cached_property
    def _choices(self) -> Array:
        """(head, node) of a single tree."""
        return np.array([node.choices for node in self._model.trees[0].nodes]).T.copy()

    @cached_property
    def _chosen(self) -> dict[int, Array]:
        """By labelled head, each node's label."""
        pairs = enumerate(zip(self._labels, self._choices, strict=True))
        return {head: labels[own] for head, (labels, own) in pairs if labels is not None}

    def _leaves(self, rows: ArrayRows) -> Array:
        if rows.n_rows == 1:
            return np.array([OneRow(rows).leaf(self._model.trees[0])])
        if self._walk is None or not self._walk.takes(rows):
            return find_leaves(self._model.trees[0], rows)
        return np.asarray(self._walk.by_piece(rows, lambda found, _: found)[0])

    @cached_property
    def _forms(self) -> list[LinearForms]:
        """Per score, the leaves' formulas for the kernel. Empty if any reads a level."""
        model, nodes = self._model, self._model.trees[0].nodes
        scores = range(self._starts[-1] * all(term.level is None for term in model.inputs))
        return [LinearForms([leaf_terms(model, node, score) for node in nodes]) for score in scores]

    def _formulas(self, rows: ArrayRows, algebra: Algebra) -> list[Vector]:
        """The scores of a single tree whose leaves may be linear."""
        model, scores = self._model, range(self._starts[-1])
        is_large = rows.n_rows >= max(COMPILED_ROWS, COMPILED_STEPS / max(len(model.inputs), 1))
        if is_large and self._forms and self._walk and self._walk.takes(rows):
            numbers = rows.numbers({term.feature for term in model.inputs}, len(model.features))

            def compute(leaves: Array, piece: slice) -> Array:
                return np.array([form.compute(numbers[piece], leaves[0]) for form in self._forms])

            return list(self._walk.by_piece(rows, compute))
        nodes, leaves = model.trees[0].nodes, self._leaves(rows)
        if rows.n_rows == 1:
            return [formulas.leaf_score(algebra, model, nodes[leaves[0]], one) for one in scores]
        values = self._scores.take(leaves, axis=1)
        for index, node in enumerate(nodes):
            if node.split is None and node.slopes:
                picks = np.flatnonzero(leaves == index)
                own = rows.take(picks)
                for score in scores:
                    values[score, picks] = formulas.leaf_score(own, model, node, score)
        return list(values)

    @cached_property
    def _terms(self) -> tuple[Array, Array, Array]:
        """Per (term, score) of an ensemble's sums: its tree, and where its values start.

        Terms are padded to a power of two with ones that read zeros. Last come all the values.
        """
        terms: list[list[tuple[int, int]]] = [[] for _ in range(self._starts[-1])]
        width, size = self._scores.shape
        for place, tree in enumerate(self._model.trees):
            for own in range(len(tree.nodes[0].scores)):
                terms[tree.offset + own].append((place, own * size))
        count = 1 << (max(map(len, terms)) - 1).bit_length()
        padded = np.array([own + [(0, width * size)] * (count - len(own)) for own in terms])
        values = np.r_[self._scores.ravel(), np.zeros(len(self._model.trees[0].nodes))]
        return padded[:, :, 0].T.copy(), padded[:, :, 1].T.copy(), values

    def _sums(self, rows: ArrayRows) -> list[Vector]:
        """Per score, what an ensemble's trees add up to, in the order of `formulas.total`."""
        trees, starts, values = self._terms

        def add_up(leaves: Array) -> Array:
            parts = values[leaves[trees] + (starts if leaves.ndim == 1 else starts[:, :, None])]
            while len(parts) > 1:
                parts = parts[::2] + parts[1::2]
            return np.asarray(parts[0])

        if self._walk is None or not self._walk.takes(rows):
            sizes = np.cumsum([0, *(len(tree.nodes) for tree in self._model.trees[:-1])])
            sums = add_up(self.leaves_by_tree(rows) + sizes[:, None])
            return list(sums[:, 0].tolist() if rows.n_rows == 1 else sums)
        if rows.n_rows == 1:
            return list(add_up(self._walk.leaves_of_one(rows)).tolist())
        return list(self._walk.by_piece(rows, lambda found, _: add_up(found)))


def _column(values: Vector, n_rows: int) -> Array:
    """A value for each row, where a formula may have given one for all."""
    return values if getattr(values, "ndim", 0) else np.array([values]).repeat(n_rows)
