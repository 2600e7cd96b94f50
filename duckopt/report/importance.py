"""How much of the fall in loss each feature accounts for."""

from duckopt.model.model import Model
from duckopt.model.splits import Hyperplane


def importances(model: Model) -> list[float]:
    """A share per feature. They add up to 1, or are all 0 if the model has no split."""
    gains = [0.0] * len(model.features)
    for tree in model.trees:
        for index, split in tree.splits():
            gain = max(tree.gain(index), 0.0)
            if isinstance(split, Hyperplane):
                for term, share in zip(split.inputs, split.shares, strict=True):
                    gains[term.feature] += gain * share
            else:
                gains[split.feature] += gain
    total = sum(gains)
    return [gain / total if total else 0.0 for gain in gains]
