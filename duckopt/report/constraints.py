"""A fit's constraints in words, and whether the data runs against a monotonic one."""

import json
import warnings
from collections.abc import Mapping

from duckopt.metrics.dispatch import metrics_for
from duckopt.model.heads import label_text
from duckopt.model.model import Model
from duckopt.model.schema import TIMES
from duckopt.pushdown.training_data import TrainingData
from duckopt.sqlgen.literals import double
from duckopt.tasks.estimates import estimate
from duckopt.tasks.rows import Expression

# In standard errors, how far a covariance must lie on the wrong side of 0.
_PLAINLY = 3
# The other parameters that restrict a tree, each with the words before its value.
_RESTRICTIONS = {
    "root_feature": "the first split is on",
    "split_features": "splits use only",
    "cut_points": "the only thresholds are",
    "fixed_splits": "the top of the tree is",
    "interaction_cst": "a path uses features of only one list in",
    "max_treatment_share": "the greatest shares of treatments are",
    "treatment_costs": "outcomes are net of the costs",
    "budget": "the greatest mean cost per row is",
}


def constraint_notes(
    model: Model, directions: Mapping[int, int], training: TrainingData | None
) -> list[str]:
    """A note per constraint. `directions` are the user's, by feature."""
    notes, outcome = [], _outcome_name(model)
    trends = _trends(model, list(directions), training) if training else {}
    for index, sign in directions.items():
        name = model.features[index].name
        way = "falls" if sign > 0 else "rises"
        notes.append(f"Constraint: {outcome} never {way} as {name} rises")
        if trends.get(index, 0) * sign < -_PLAINLY:
            warning = (
                f"in the training rows, {outcome} {way} as {name} rises, against monotonic_cst"
            )
            advice = "Check its sign" + ", and pos_label" * model.heads[0].is_classification
            notes.append(f"Warning: {warning}. {advice}.")
            warnings.warn(f"I{warning[1:]}. {advice}.", stacklevel=2)
    for name, words in _RESTRICTIONS.items():
        if (value := model.parameters.get(name)) is not None:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            notes.append(f"Constraint: {words} {text}")
    return notes


def _outcome_name(model: Model) -> str:
    head = model.heads[0]
    if head.is_classification:
        return f"P({head.target} = {label_text(head.labels[head.main_scores()[0]])})"
    return head.target


def _trends(model: Model, features: list[int], training: TrainingData) -> dict[int, float]:
    """By feature, its covariance with the outcome, in standard errors."""
    rows = training.rows
    if not features or "y" not in rows.targets:
        return {}
    observed = metrics_for(model, rows, training.source.dialect).observed()
    values = [
        observed[model.heads[0].main_scores()[0]],
        *(_value(model, one, training) for one in features),
    ]
    sums = {f"sum{i}": rows.total(value) for i, value in enumerate(values)}
    sums |= {
        f"weight{i}": rows.total(value.notnull().ifelse(double(1), double(0)))
        for i, value in enumerate(values)
    }
    totals = rows.aggregate(**sums)
    outcome, *centred = (
        (value - double((totals[f"sum{i}"] or 0) / (totals[f"weight{i}"] or 1))).fill_null(
            double(0)
        )
        for i, value in enumerate(values)
    )
    own = estimate(rows, [outcome * one for one in centred], [0.0] * len(centred))[0]
    return {
        index: mean / error
        for index, mean, error in zip(features, own.means, own.errors, strict=True)
        if error > 0
    }


def _value(model: Model, index: int, training: TrainingData) -> Expression:
    """A feature as a number in its own order. Missing values and special codes are NULL."""
    feature, columns = model.features[index], training.columns
    if feature.scale != "numeric":
        return columns.column(index).cases(
            *[(one, double(i)) for i, one in enumerate(feature.levels)]
        )
    value = columns.time_count(index) if feature.type in TIMES else columns.value(index)
    is_amount = value.abs() < double(1e100)
    if feature.levels:
        is_amount &= ~columns.is_in(index, feature.levels)
    return is_amount.ifelse(value, None)
