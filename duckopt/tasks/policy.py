"""Policy: a leaf sums each treatment's cost, and takes the cheapest."""

import math
from copy import copy
from dataclasses import dataclass

import ibis
import numpy as np
from msgspec.structs import replace

from duckopt.errors import DuckoptError
from duckopt.model.heads import TreatmentHead
from duckopt.model.model import Model
from duckopt.model.tree import Node, Tree
from duckopt.predict.sql.cases import case_expression, leaf_expression
from duckopt.predict.sql.columns import TableRows
from duckopt.sqlgen.literals import double
from duckopt.tasks.estimates import estimate
from duckopt.tasks.rows import Expression, Rows, number, power_of_two, require_numbers, round_off
from duckopt.tasks.task import WEIGHT, Statistic, Task, Term
from duckopt_udfs.common import losses
from duckopt_udfs.common.layout import Floats, Ints

_HELD_OUT = "Held out to rank the treatments"


@dataclass(frozen=True, kw_only=True)
class PolicyRows(Rows):
    """Rows with a reward per treatment of `head`."""

    head: TreatmentHead
    # The columns that the rewards came from, as the user named them.
    names: tuple[str, ...]
    # Rows that are kept from the fit, to estimate each leaf's outcomes.
    held_out: Rows | None = None


def rewards_of(rows: Rows) -> list[Expression]:
    """A column of doubles per treatment. Raises if any row was left out for lacking one."""
    targets = rows.targets["rewards"]
    for target in targets:
        require_numbers(target)
    is_estimated = isinstance(rows, PolicyRows) and rows.head.observed_in is not None
    if rows.n_rows_without_target and not is_estimated:
        raise DuckoptError(
            f"A reward is NULL or NaN in {rows.n_rows_without_target:,} of the rows. Every row "
            "needs a reward for every treatment: if only the outcome of the treatment given is "
            "known, pass that column and `treatments`, or use RewardEstimator."
        )
    return [number(target) for target in targets]


class Policy(Task):
    """Costs are relative to the first treatment's, so that what all rewards share costs no digits.

    `caps` holds the greatest share of the weight for each treatment. The search meets those
    through Lagrange `multipliers`, which each unit of weight pays for its treatment.
    """

    criterion = warm_criterion = validation_criterion = "reward"

    def __init__(self, rows: PolicyRows, caps: Floats) -> None:
        head, self._rows = rows.head, rows
        self.heads, self.caps, self.multipliers = (head,), caps, np.zeros(len(caps))
        self.size, self.is_capped = len(caps), bool((caps < 1).any())
        rewards = rewards_of(rows)
        most, least = ibis.greatest(*rewards), ibis.least(*rewards)
        sums = rows.aggregate(
            high=most.max(), low=least.min(), spread=rows.total(most - least), weight=rows.total()
        )
        if not max(sums["high"], -sums["low"]) < 1e150:
            raise DuckoptError("The rewards contain infinity or a number over 1e150.")
        unit = power_of_two(max(sums["spread"] / sums["weight"], 1e-150))
        self._unit = -unit if head.maximize else unit
        self._spread = (most - least) * double(1 / unit)

        def cost(reward: Expression) -> Expression:
            return (reward - rewards[0]) * double(1 / self._unit)

        self._least, self._first = self.size + self.is_capped, self.size + self.is_capped + 1
        self.statistics = (
            *(Statistic(cost(reward)) for reward in rewards),
            *[Statistic()] * self.is_capped,
            Statistic(cost(most if head.maximize else least), is_searched=False),
            Statistic(rewards[0], is_searched=False),
        )

    def with_multipliers(self, multipliers: Floats) -> "Policy":
        """The same task with other multipliers."""
        other = copy(self)
        other.multipliers = multipliers
        return other

    def terms(self, criterion: str) -> list[Term]:
        kind = losses.COST_MATRIX if self.is_capped else losses.CHEAPEST
        return [Term(kind, 0, len(self.searched))]

    def matrix(self) -> Floats:
        return np.c_[np.eye(self.size), self.multipliers] if self.is_capped else super().matrix()

    def regrets(self, sums: Floats) -> Floats:
        """(leaf, treatment): the loss of that choice, without its multiplier."""
        return np.asarray(sums[:, : self.size] - sums[:, [self._least]])

    def omitted_loss(self, sums: Floats) -> Floats:
        return np.asarray(-sums[:, self._least])

    def baseline(self, sums: Floats) -> float:
        """The regret of the best treatment that all rows may have."""
        return float(self.regrets(sums[None])[0, self.caps >= 1].min())

    def weight_coefficients(self) -> Floats | None:
        return np.eye(self.size + 1)[self.size] if self.is_capped else None

    def sampling_weight(self) -> Expression:
        return self._spread

    def choose(self, sums: Floats, multipliers: Floats | None = None) -> Ints:
        """The first of the best treatments. Rounding keeps a sum's last digits from deciding."""
        means = sums[:, : self.size] / np.maximum(sums[:, [WEIGHT]], 1e-300)
        return np.asarray(
            np.round(means + (self.multipliers if multipliers is None else multipliers), 11).argmin(
                1
            )
        )

    def predict(self, sums: Floats) -> Node:
        outcomes = (sums[self._first] + sums[: self.size] * self._unit) / sums[WEIGHT]
        return Node(scores=tuple(outcomes.tolist()), choices=(int(self.choose(sums[None])[0]),))

    def held_out_loss(self, fitted: Floats, held: Floats, criterion: str) -> Floats:
        costs = self.regrets(held) + held[:, [WEIGHT]] * self.multipliers
        return np.asarray(costs[np.arange(len(held)), self.choose(fitted)])

    def add_estimates(self, model: Model, rows: Rows, columns: TableRows) -> Model:
        summary, held = model.summary, self._rows.held_out
        if held:
            rows, columns = held, TableRows(held.table, model.features, columns.dialect)
            notes = [note for note in summary.notes if not note.startswith(_HELD_OUT)]
            summary = replace(summary, notes=(*notes, f"{_HELD_OUT}: {held.n_rows:,} rows"))
        tree = with_rankings(model.trees[0], rows, columns, are_held_out=held is not None)
        summary = replace(summary, targets={"rewards": self._rows.names})
        return replace(model, trees=(tree,), summary=summary)


def with_rankings(tree: Tree, rows: Rows, columns: TableRows, are_held_out: bool) -> Tree:
    """The tree with each leaf's estimates from these rows.

    Per treatment there is the mean `outcome` and its `standard_error`, and the standard error of
    its difference from the leaf's treatment, which pairs the two rewards of each row.
    """
    rewards, size = rewards_of(rows), len(tree.nodes[0].scores)
    taken = case_expression(columns, tree, lambda i: tree.nodes[i].choices[0], rewards.__getitem__)
    estimates = estimate(
        rows,
        [*rewards, *(reward - taken for reward in rewards)],
        [*tree.nodes[0].scores, *[0.0] * size],
        leaf_expression(columns, tree),
    )
    nodes = list(tree.nodes)
    for leaf in tree.leaves():
        n_rows, means, errors, *_ = estimates.get(
            leaf, (0, [math.nan] * size, [math.nan] * 2 * size)
        )
        statistics = {
            "outcome": means[:size],
            "standard_error": round_off(errors[:size]),
            "difference_error": round_off(errors[size:]),
            "n_held_out" if are_held_out else "n_fitted": [n_rows],
        }
        details = {
            name: tuple(None if math.isnan(value) else float(value) for value in values)
            for name, values in statistics.items()
        }
        nodes[leaf] = replace(nodes[leaf], details=details)
    return replace(tree, nodes=tuple(nodes))
