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


def best_objective(columns, y, weights, criterion, depth, cp=0.0, minbucket=1, mode=None):
    """The least objective of any tree, by trying them all."""
    baseline = leaf_loss(criterion, y, weights)
    splits = {upper.tobytes(): upper for one in columns for upper in all_splits(one, mode)}.values()
    known = {}

    def best(rows, depth):
        if rows.sum() < minbucket:
            return math.inf
        key = (rows.tobytes(), depth)
        if key not in known:
            options = [leaf_loss(criterion, y[rows], weights[rows]) / baseline]
            for upper in splits if depth else ():
                options.append(best(rows & upper, depth - 1) + best(rows & ~upper, depth - 1) + cp)
            known[key] = min(options)
        return known[key]

    return best(np.ones(len(y), bool), depth) if baseline > 1e-12 else 0.0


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
