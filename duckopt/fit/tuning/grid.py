"""Running a grid search."""

import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from duckopt.errors import DuckoptError
from duckopt.files import has_table_ending
from duckopt.fit.runner import Runner
from duckopt.fit.tuning.folds import Validation, default_plan
from duckopt.fit.tuning.selection import fit_candidates
from duckopt.learners.base.learner import Learner
from duckopt.learners.base.optimal import OptimalTreeLearner
from duckopt.learners.parameters.declaration import declared, is_number, json_form
from duckopt.pushdown.holdouts import FLAG_COLUMN, divide, stacked
from duckopt.pushdown.training_data import WEIGHT_ROLE, TrainingData

if TYPE_CHECKING:
    from duckopt.learners.grid import GridSearch

# A row of the results: the candidate's parameters, its validation loss and that one's error.
Point = tuple[dict[str, Any], float, float]
# Under these, regression losses differ in kind, so only the squared error can compare them.
_LOSS_PARAMETERS = {"criterion", "tweedie_variance_power", "hinge_epsilon"}


def search(
    grid: "GridSearch",
    data: Any,
    positional: Sequence[Any],
    arguments: Mapping[str, Any],
    options: Mapping[str, Any],
) -> tuple[Learner, dict[str, Any], pa.Table]:
    """The best learner fitted on all rows, its point of the grid, and the table of all points."""
    candidates, learner = grid.candidates(), grid.learner
    targets, weight, features = learner._bind(positional, arguments)
    plan, validation = _plan(grid, options), options.get("validation")
    with ExitStack() as stack:
        if not (validation is None or is_number(validation) or _is_column(validation)):
            data, targets, weight = _stack(stack, learner, data, targets, weight, validation)
            validation = FLAG_COLUMN
        column = validation if isinstance(validation, str) else None
        training, runner = stack.enter_context(
            learner._training(data, targets, weight, features, column)
        )
        if isinstance(learner, OptimalTreeLearner):
            stored = {name: value for name, value in options.items() if name != "validation"}
            stored |= {"validation": plan.holdout} if plan.holdout else {}
            record = {"grid": json_form(grid.grid), "options": stored}
            best, points = _search_on_cells(grid, candidates, training, runner, plan, record)
        else:
            best, points = _search_by_refitting(grid, candidates, training, runner, plan)
    tuned = {"max_depth": best.max_depth_, "cp": best.cp_}
    chosen = {name: getattr(best, name) for name in grid.grid}
    return best, chosen | (tuned if isinstance(best, OptimalTreeLearner) else {}), _table(points)


def _is_column(validation: Any) -> bool:
    return isinstance(validation, str) and not has_table_ending(validation)


def _plan(grid: "GridSearch", options: Mapping[str, Any]) -> Validation:
    learner, criterion = grid.learner, options["validation_criterion"]
    holdout = options.get("validation") if is_number(options.get("validation")) else None
    if holdout is not None and not 0 < holdout < 1:
        raise DuckoptError(f"A share for validation must lie between 0 and 1, but is {holdout}.")
    if isinstance(learner, OptimalTreeLearner):
        kind = next(one.kind for one in declared(learner) if one.name == "criterion")
        is_auc = criterion == "auc" and learner.estimator_type == "classifier"
        if not (criterion is None or is_auc or kind.accepts(criterion)):
            also = ", or 'auc'" if learner.estimator_type == "classifier" else ""
            raise DuckoptError(
                f"validation_criterion must be {kind.description}{also}, but is {criterion!r}."
            )
        if learner.estimator_type == "regressor" and _LOSS_PARAMETERS & grid.grid.keys():
            criterion = criterion or "mse"
    return Validation(options.get("n_folds"), holdout, criterion, seed=learner.random_state)


def _stack(
    stack: ExitStack, learner: Learner, data: Any, targets: dict[str, Any], weight: Any, held: Any
) -> tuple[Any, dict[str, Any], Any]:
    """The training and validation tables as one, with the targets and weight as its columns."""
    second, *own = held if isinstance(held, tuple) else (held,)
    by_label = learner._is_by_label(weight)
    given = [(targets, weight), learner._bind(own, {})[:2] if own else (targets, weight)]
    roles = [
        learner._arguments(named) | {WEIGHT_ROLE: None if by_label else weights}
        for named, weights in given
    ]
    source, names = stack.enter_context(stacked([data, second], roles))
    named = {role: names[role] if learner.roles.get(role) else names[role][0] for role in targets}
    return source, named, names[WEIGHT_ROLE][0] if WEIGHT_ROLE in names else weight


def _search_on_cells(
    grid: "GridSearch",
    candidates: Sequence[Any],
    training: TrainingData,
    runner: Runner,
    plan: Validation,
    record: dict[str, Any],
) -> tuple[Learner, list[Point]]:
    outcome = fit_candidates(candidates, training, runner, plan, record)
    points = [
        (
            {name: getattr(candidate, name) for name in grid.grid}
            | {"max_depth": trial.settings.max_depth, "cp": trial.choice.cp},
            trial.choice.loss,
            trial.choice.error,
        )
        for candidate, trial in outcome.trials
    ]
    return outcome.winner._adopt(outcome.model), points


def _search_by_refitting(
    grid: "GridSearch",
    candidates: Sequence[Learner],
    training: TrainingData,
    runner: Runner,
    plan: Validation,
) -> tuple[Learner, list[Point]]:
    """Fit each candidate on each fold in the database. The loss is 1 less its `score`."""
    plan = default_plan(plan, training.rows.n_rows)
    by_class = grid.learner.estimator_type == "classifier"
    folds = divide(training, plan.n_folds, plan.holdout, by_class, plan.seed)
    points: list[Point] = []
    with runner.time_share(0.6):
        for candidate in candidates:
            losses = []
            for fitting, held in folds:
                fitted = candidate.with_params()._adopt(
                    candidate._stamp(candidate._train(fitting, runner))
                )
                metrics = fitted._metrics(held.rows, training.source.dialect)
                losses.append(1 - fitted._pick_score(metrics, plan.criterion))
            error = np.std(losses, ddof=1) / len(losses) ** 0.5 if len(losses) > 1 else np.nan
            point = {name: getattr(candidate, name) for name in grid.grid}
            points.append((point, float(np.mean(losses)), float(error)))
            if runner.is_out_of_time():
                break
    best = candidates[int(np.argmin([loss for _, loss, _ in points]))]
    return best._adopt(best._stamp(best._train(training, runner))), points


def _table(points: Sequence[Point]) -> pa.Table:
    parameters, losses, errors = zip(*points, strict=True)
    columns = {}
    for name in parameters[0]:
        values = [json_form(point[name]) for point in parameters]
        kinds = {float if type(value) is int else type(value) for value in values} - {type(None)}
        is_plain = len(kinds) <= 1 and not kinds & {list, dict}
        columns[name] = values if is_plain else [json.dumps(value) for value in values]
    ranks = np.searchsorted(np.sort(losses), losses) + 1
    figures = {"validation_loss": losses, "standard_error": pa.array(errors, from_pandas=True)}
    return pa.table(columns | figures | {"rank": ranks})
