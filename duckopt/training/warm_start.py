"""Starting from an earlier tree, and changing its splits only where that pays."""

from collections.abc import Sequence
from dataclasses import replace as changed
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from duckopt.model.model import Model
from duckopt.model.schema import Level
from duckopt.model.splits import Hyperplane, Split, Subset, Threshold
from duckopt.model.tree import Node, Tree
from duckopt.scoring import formulas
from duckopt.training.drafts import Draft
from duckopt.training.encoding import Encoding
from duckopt.training.jobs import Crew, Order
from duckopt.training.leaves import Ledger, finish, sum_cells
from duckopt.training.pruning import objective
from duckopt.training.restarts import FULL
from duckopt.training.settings import Settings

Path = tuple[bool, ...]


class WarmStart(NamedTuple):
    """An earlier model, and what each change to its splits must save of the objective."""

    model: Model
    penalty: float


class Anchor:
    """The earlier tree in terms of today's features, less any split that today's rules forbid."""

    def __init__(
        self, start: WarmStart, ledger: Ledger, encoding: Encoding, settings: Settings
    ) -> None:
        self._start, self._ledger, self._encoding = start, ledger, encoding
        self._settings = settings
        old, paths = start.model.trees[0], start.model.trees[0].paths()
        self.tree = old.edit(lambda i: Node(self._translate(old.nodes[i].split, len(paths[i]))))
        self._splits = _splits_by_path(self.tree)

    @property
    def settings(self) -> Settings:
        """The settings to finish a tree by. Dropping a split is a change too."""
        return changed(self._settings, cp=max((self._settings.cp or 0) - self._start.penalty, 0))

    def candidates(self, best: Tree, crew: Crew) -> list[Tree]:
        """The earlier tree, its local improvements and the best new tree, each kept near it."""
        trees = [best]
        if self._encoding.books and self._settings.max_depth and self._settings.localsearch:
            problem, warm = self._encoding.problems(self._settings)
            bar = self._start.penalty * self._encoding.task.baseline(self._encoding.table.total)
            sticky = problem._replace(
                rules=problem.rules._replace(tolerance=max(bar, problem.rules.tolerance))
            )
            order = Order(self._draft(), FULL, self._settings.seed)
            for problems in ((sticky, warm), (problem, warm)):
                trees += map(self._encoding.tree, crew.run(problems, [order]))
        has_root = self._splits or self._settings.root_feature is None
        return [*([self.tree] if has_root else []), *map(self._revert, trees)]

    def charge(self, tree: Tree) -> float:
        """The penalty for the splits that a tree adds, drops or changes."""
        splits = _splits_by_path(tree)
        places = splits.keys() | self._splits.keys()
        return self._start.penalty * sum(splits.get(at) != self._splits.get(at) for at in places)

    def _revert(self, tree: Tree) -> Tree:
        """Undo each change, from the root down, that does not pay its penalty."""
        value = self._value(tree)
        for path in sorted(_splits_by_path(tree), key=len):
            places = {_sides(steps): index for index, steps in enumerate(tree.paths())}
            if path in places and tree.nodes[places[path]].split not in (
                None,
                self._splits.get(path),
            ):
                nodes = list(tree.nodes)
                nodes[places[path]] = replace(nodes[places[path]], split=self._splits.get(path))
                trial = Tree(tuple(nodes)).edit(nodes.__getitem__)
                is_forced = not path and self._settings.root_feature is not None
                if (trial_value := self._value(trial)) <= value and not (
                    is_forced and not self._splits
                ):
                    tree, value = trial, trial_value
        return tree

    def _value(self, tree: Tree) -> float:
        """A tree's objective on the cells, with its penalty."""
        cells = changed(self._encoding.table, is_exact=True)
        ledger = Ledger(self._ledger.found, self._ledger.task, cells)
        finished = finish(ledger, sum_cells(cells, tree), self.settings)
        return objective(finished, self._settings.cp or 0) + self.charge(finished)

    def _translate(self, split: Split | None, depth: int) -> Split | None:
        if split is None or depth >= (self._settings.max_depth or 0):
            return None
        old, features = self._start.model.features, self._encoding.features
        if isinstance(split, Hyperplane):
            is_same = [(f.name, f.type) for f in old] == [(f.name, f.type) for f in features]
            return split if is_same else None
        was = old[split.feature]
        book = next((one for one in self._encoding.books if one.feature.name == was.name), None)
        if book is None or (not depth and self._settings.root_feature not in (None, book.index)):
            return None
        feature, rule = features[book.index], book.rule
        kinds = {(one.type.replace("integer", "float")[:5], one.scale) for one in (was, feature)}
        if len(kinds) > 1 or rule.forced_upper not in (None, split.missing_upper):
            return None
        if feature.scale == "numeric" and feature.levels != was.levels:
            return None
        if isinstance(split, Subset):
            split = replace(split, levels=_among(split.levels, feature.levels))
            return replace(split, feature=book.index) if split.levels else None
        if isinstance(split, Threshold) and split.value not in (rule.cut_points or [split.value]):
            return None
        return replace(split, feature=book.index)

    def _draft(self) -> Draft:
        """The earlier tree for the kernels. A hyperplane ends its branch."""
        encoding, cells = self._encoding, self._encoding.cells
        columns = {book.index: column for column, book in enumerate(encoding.books)}
        splits: dict[int, Split | None] = {1: None}
        for path, split in sorted(self._splits.items(), key=lambda item: len(item[0])):
            node = int("".join("01"[side] for side in (True, *path)), 2)
            if node in splits and not isinstance(split, Hyperplane):
                splits |= {node: split, 2 * node: None, 2 * node + 1: None}
        blank = Draft.leaf(encoding.n_free)
        draft = Draft._make(np.repeat(array, len(splits), axis=0) for array in blank)
        draft.ids[:] = sorted(splits)
        for place, found in enumerate(map(splits.get, draft.ids.tolist())):
            if found is not None and not isinstance(found, Hyperplane):
                column = columns[found.feature]
                codes, n_free = cells.codes[column], cells.n_free[column]
                is_upper = formulas.departs(encoding.table.rows, found) != found.missing_upper
                draft.nodes["feature"][place] = column
                draft.nodes["cut"][place] = max(int(codes[~is_upper].max(initial=0)), n_free - 1)
                draft.sides[place, codes[is_upper & (codes < n_free)]] = 1
        return draft


def _among(levels: Sequence[Level], known: Sequence[Level]) -> tuple[Level, ...]:
    return tuple(filter(set(known).__contains__, levels))


def _sides(steps: Sequence[tuple[int, bool]]) -> Path:
    return tuple(upper for _, upper in steps)


def _splits_by_path(tree: Tree) -> dict[Path, Split]:
    paths = tree.paths()
    return {_sides(paths[index]): split for index, split in tree.splits()}
