"""How much of the fall in loss each feature accounts for."""

from duckopt.model.model import Model
from duckopt.model.splits import Hyperplane, Split


def importances(model: Model) -> list[float]:
    """A share per feature. They add up to 1, or are all 0 if the model has no split."""
    gains = [0.0] * len(model.features)
    for tree in model.trees:
        for index, split in tree.splits():
            gain = max(tree.gain(index), 0.0)
            for feature, share in split_shares(split):
                gains[feature] += gain * share
    total = sum(gains)
    return [gain / total if total else 0.0 for gain in gains]


def split_shares(split: Split) -> list[tuple[int, float]]:
    """The features of a split, each with its share of it."""
    if isinstance(split, Hyperplane):
        return [
            (term.feature, share) for term, share in zip(split.inputs, split.shares, strict=True)
        ]
    return [(split.feature, 1.0)]
