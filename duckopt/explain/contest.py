"""Several models' scores on the same rows, in one pass. A large forest is slow to score as SQL."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from duckopt.explain.metrics import skill
from duckopt.model.heads import ClassHead
from duckopt.model.model import Model
from duckopt.pushdown.profile import Profile
from duckopt.pushdown.sums import floats
from duckopt.scoring.arrays import Array, ArrayRows, label_array, to_array
from duckopt.scoring.prepared import PreparedModel
from duckopt.tasks.classification import mean_auc
from duckopt.tasks.rows import number


def score_together(
    models: Sequence[Model], held: Profile
) -> tuple[str, list[float], list[float | None]]:
    """The metric's name, and each model's score and AUC. The models have the profile's features."""
    head = models[0].heads[0]
    actual, weights, outputs = _predict(models, held, isinstance(head, ClassHead))
    if not isinstance(head, ClassHead):
        values = floats(actual)
        spread = float(weights @ (values - np.average(values, weights=weights)) ** 2)
        scores = [skill(float(weights @ (values - own[0]) ** 2), spread) for own in outputs]
        return "r2", scores, [None] * len(models)
    labels = pa.array(label_array(head)).cast(actual.type)
    classes = pc.index_in(actual, labels).fill_null(-1).to_numpy()
    masses = (classes[:, None] == np.arange(len(labels))) * weights[:, None]
    is_right = [label_array(head)[classes] == own[0] for own in outputs]
    scores = [float(np.average(one & (classes >= 0), weights=weights)) for one in is_right]
    has_pairs = np.count_nonzero(masses.sum(axis=0)) > 1
    areas = [mean_auc(np.array(own[1:]).T, masses) if has_pairs else None for own in outputs]
    return "accuracy", scores, areas


def _predict(
    models: Sequence[Model], held: Profile, has_classes: bool
) -> tuple[pa.ChunkedArray, Array, list[list[Array]]]:
    """The target, the weights, and each model's output columns."""
    rows, [target] = held.rows, held.rows.targets["y"]
    columns = {f"x{index}": held.columns.column(index) for index in range(len(held.features))}
    columns["y"] = target.column if has_classes else number(target)
    columns |= {} if rows.weight is None else {"weight": rows.weight}
    wanted = [(one.head, one.score) for one in models[0].columns()]
    actual, weights, parts = [], [], []
    for batch in held.source.batches(rows.table.select(**columns), rows.n_rows):
        arrays = ArrayRows(
            list(map(to_array, batch.columns[: len(held.features)])).__getitem__, len(batch)
        )
        parts.append([PreparedModel.of(model).outputs(arrays, wanted) for model in models])
        actual.append(batch["y"])
        weights.append(np.ones(len(batch)) if rows.weight is None else batch["weight"].to_numpy())
    outputs = [
        list(map(np.concatenate, zip(*own, strict=True))) for own in zip(*parts, strict=True)
    ]
    return pa.chunked_array(actual), np.concatenate(weights), outputs
