"""Putting a fit's results together as a model."""

from collections.abc import Mapping, Sequence
from typing import Any

from duckopt.model.model import Model, Summary
from duckopt.model.schema import Feature
from duckopt.model.serial import FORMAT_VERSION
from duckopt.pushdown.training_data import TrainingData


def assemble_model(
    training: TrainingData, features: Sequence[Feature], facts: Mapping[str, Any], **parts: Any
) -> Model:
    """A model from its heads and trees (`parts`), and the `facts` of its summary.

    The learner adds its own name and parameters.
    """
    rows = training.rows
    summary = Summary(
        n_rows=rows.n_rows,
        targets={role: tuple(t.name for t in ones) for role, ones in rows.targets.items()},
        n_rows_without_target=rows.n_rows_without_target,
        identifiers=training.identifiers,
        named_features=training.has_names,
        weight_column=training.weight_column,
        group_column=training.group_column,
        exposure_column=training.exposure_column,
        input_columns=training.input_columns if len(training.input_columns) > len(features) else (),
        **facts,
    )
    return Model(FORMAT_VERSION, "", {}, summary, tuple(features), **parts)
