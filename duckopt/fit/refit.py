"""Changing a fitted optimal tree: new leaves for new data, and pruning."""

from collections.abc import Mapping, Sequence
from dataclasses import replace as changed
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from duckopt.fit.finalize.pruning import collapse, objective, prune, pruning_path
from duckopt.learners.base.optimal import OptimalTreeLearner
from duckopt.model.heads import ClassHead, LabelledHead
from duckopt.model.model import Model
from duckopt.model.tree import Tree
from duckopt.predict.outputs import feature_types, match_columns
from duckopt.pushdown.training_data import TrainingData

# Pruning on validation rows scores at most this many of the trees on the path.
_MOST_STEPS = 40


def refit_leaves(
    learner: OptimalTreeLearner,
    model: Model,
    data: Any,
    targets: Mapping[str, Any],
    weight: Any,
) -> Model:
    """The model with the same splits, and the leaves that `learner` fits to new rows."""
    from duckopt.fit.finalize.node_statistics import NodeStatistics

    names = [feature.name for feature in model.features]
    data, types = match_columns(model, data), feature_types(model)
    with learner._training(data, targets, weight, names, types=types) as (training, _):
        training = _with_known_labels(changed(training, features=model.features), model)
        task = learner._leaf_task(training)
        node_statistics = NodeStatistics(training, task)
        [summed] = node_statistics.sum(model.trees)
        summary = replace(
            model.summary,
            n_rows=training.rows.n_rows,
            n_rows_without_target=training.rows.n_rows_without_target,
        )
        refitted = replace(
            model, heads=task.heads, summary=summary, parameters=learner.stored_params()
        )
        return learner._finish(
            with_tree(learner, refitted, node_statistics.annotate(summed)), training, task
        )


def _with_known_labels(training: TrainingData, model: Model) -> TrainingData:
    """Keep the model's labels, and so its output columns, even if the new rows lack some."""
    rows, shared = training.rows, {}
    labelled = rows.targets.get("y") or rows.targets.get("treatments", ())
    for head, target in zip(model.heads, labelled, strict=False):
        if isinstance(head, LabelledHead):
            keys = rows.labels(target).keys
            known = pa.array(head.labels).cast(keys.type)
            shared[target.name] = pa.concat_arrays([known, keys]).unique().sort()
    return changed(training, rows=changed(rows, shared_labels=shared))


def with_tree(learner: OptimalTreeLearner, model: Model, tree: Tree) -> Model:
    """The model with a changed tree, which keeps its monotonic constraints but no proof."""
    from duckopt.fit.finalize.monotonic import enforce_monotonicity

    score = -1 if isinstance(model.heads[0], ClassHead) else 0
    tree = enforce_monotonicity(tree, model.features, learner._directions(model.features), score)
    summary = model.summary.of_other_tree(objective(tree, model.summary.cp))
    return replace(model, trees=(tree,), summary=summary, alternatives=())


def pruned(learner: OptimalTreeLearner, cp: float | None, max_depth: int | None) -> Model:
    """The learner's model, cut to a depth and pruned by weakest link."""
    model = learner.model_
    tree, summary = model.trees[0], model.summary
    if max_depth is not None:
        tree = collapse(tree, {i for i, path in enumerate(tree.paths()) if len(path) >= max_depth})
        summary = replace(summary, max_depth=min(max_depth, summary.max_depth or 0))
    if cp is not None:
        tree = prune(tree, cp, keeps_root=learner.root_feature is not None)
        summary = replace(summary, cp=float(cp))
    return with_tree(learner, replace(model, summary=summary), tree)


def pruned_by_score(
    learner: OptimalTreeLearner,
    data: Any,
    targets: Sequence[Any],
    arguments: Mapping[str, Any],
) -> Model:
    """The smallest of the best-scoring trees on the weakest-link path."""
    steps = np.array([learner.cp_, *pruning_path(learner.model_.trees[0])[0]])
    steps = np.unique(steps[steps >= learner.cp_])
    middles = np.r_[steps[0], (steps[1:-1] + steps[2:]) / 2, 2 * steps[-1]]
    picks = np.unique(np.linspace(0, len(middles) - 1, _MOST_STEPS).round().astype(int))
    models = [pruned(learner, float(cp), None) for cp in middles[picks][::-1]]
    copies: list[Any] = [learner.with_params()._adopt(model) for model in models]
    # A minimizer's score is its mean outcome.
    sign = -1 if learner.maximizes is False and arguments.get("criterion") != "r2" else 1
    scores = [sign * one.score(data, *targets, **arguments) for one in copies]
    return models[int(np.argmax(scores))]
