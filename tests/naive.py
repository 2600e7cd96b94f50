"""Slow and obvious versions of what the kernels compute."""

import itertools
import math

import numpy as np


def leaf_loss(criterion, y, weights):
    if criterion == "mse":
        return float(weights @ (y - np.average(y, weights=weights)) ** 2)
    shares = np.array([weights[y == label].sum() for label in set(y)]) / weights.sum()
    impurity = {
        "misclassification": 1 - shares.max(),
        "gini": 1 - shares @ shares,
        "entropy": -shares @ np.log(shares),
    }
    return float(weights.sum() * impurity[criterion])


def is_missing(value):
    return value is None or value != value


def all_splits(column, mode="separate_class"):
    """Every way to send a column's rows to the upper child, as boolean arrays."""
    values = sorted({value for value in column if not is_missing(value)})
    if values and isinstance(values[0], str):
        sizes = range(len(values) + 1)
        uppers = [set(part) for size in sizes for part in itertools.combinations(values, size)]
    else:
        uppers = [set(values[start:]) for start in range(len(values) + 1)]
    sides = {"always_left": [False], "always_right": [True]}.get(mode, [False, True])
    for upper, side in itertools.product(uppers, sides):
        yield np.array([side if is_missing(value) else value in upper for value in column])


def best_objective(
    columns, y, weights, criterion, depth, cp=0.0, minbucket=1, mode=None, max_leaves=None
):
    """The least objective of any tree, by trying them all."""
    baseline = leaf_loss(criterion, y, weights)
    splits = {upper.tobytes(): upper for one in columns for upper in all_splits(one, mode)}.values()
    known = {}

    def best(rows, depth):
        """The least objective at each number of leaves."""
        if rows.sum() < minbucket:
            return {}
        key = (rows.tobytes(), depth)
        if key not in known:
            least = known[key] = {1: leaf_loss(criterion, y[rows], weights[rows]) / baseline}
            for upper in splits if depth else ():
                sides = (best(rows & side, depth - 1).items() for side in (upper, ~upper))
                for (n, one), (m, other) in itertools.product(*sides):
                    least[n + m] = min(least.get(n + m, math.inf), one + other + cp)
        return known[key]

    if baseline <= 1e-12:
        return 0.0
    by_size = best(np.ones(len(y), bool), depth)
    return min(value for size, value in by_size.items() if size <= (max_leaves or size))


def rescored_objective(leaves, y, weights, criterion, cp=0.0):
    """The objective of a tree that puts the rows in these leaves."""
    baseline, ids = leaf_loss(criterion, y, weights), set(leaves)
    loss = sum(leaf_loss(criterion, y[leaves == leaf], weights[leaves == leaf]) for leaf in ids)
    return (loss / baseline if baseline > 1e-12 else 0.0) + cp * (len(ids) - 1)


def prune_at(lowers, losses, cp, node=0):
    """The cost of the best pruning, and the splits that it keeps. A leaf's `lowers` entry is -1."""
    if lowers[node] < 0:
        return losses[node], set()
    (low, low_kept), (high, high_kept) = (
        prune_at(lowers, losses, cp, lowers[node] + side) for side in (0, 1)
    )
    cost = low + high + cp
    return (cost, {node} | low_kept | high_kept) if cost < losses[node] else (losses[node], set())
