"""The rows of a policy: with the rewards that were given, or with estimates of them."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields, replace
from typing import cast

import numpy as np

from duckopt.errors import DuckoptError
from duckopt.fit.policy.crossfit import Observed, observe
from duckopt.fit.runner import Runner
from duckopt.io.sources import open_source
from duckopt.model.heads import TreatmentHead, label_text
from duckopt.pushdown.hashing import chance
from duckopt.pushdown.holdouts import group_tests
from duckopt.pushdown.training_data import TrainingData
from duckopt.sqlgen.literals import double
from duckopt.tasks.policy import PolicyRows, rewards_of
from duckopt.tasks.rows import Rows, Target
from duckopt_udfs.common.layout import Floats

_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,17}")
# Keeps the draw apart from the one that samples cells.
_HOLDOUT_SALT = 6
# Under a time limit, estimating rewards leaves the rest to the search.
_ESTIMATION_SHARE = 0.5


Estimate = Callable[[Observed, Runner], Floats]


@contextmanager
def with_rewards(
    training: TrainingData,
    runner: Runner,
    maximize: bool,
    estimate: Estimate,
    held_share: float,
    seed: int,
) -> Iterator[TrainingData]:
    """The rows with a reward per treatment, less a share that is held out to rank those."""
    with ExitStack() as stack:
        if given := training.rows.targets.get("treatments"):
            labels = training.rows.treatments()
            head = TreatmentHead(labels.type, labels.values, maximize, given[0].name)
            runner.stage("Estimating rewards")
            training = stack.enter_context(with_estimated_rewards(training, head, estimate, runner))
        else:
            training = _with_given_rewards(training, maximize)
        yield _holding_out(training, held_share, seed) if held_share else training


def _policy_rows(rows: Rows, head: TreatmentHead, names: tuple[str, ...]) -> PolicyRows:
    own = {field.name: getattr(rows, field.name) for field in fields(Rows)}
    return PolicyRows(**own, head=head, names=names)


def _with_given_rewards(training: TrainingData, maximize: bool) -> TrainingData:
    """Treatments are the columns' names, which count as numbers if all are, or their positions."""
    targets = training.rows.targets["rewards"]
    if len(targets) < 2:
        raise DuckoptError(
            f"A policy needs a column of rewards for each of two or more treatments. If "
            f"{targets[0].name!r} is the observed outcome, also pass `treatments`."
        )
    names = tuple(target.name for target in targets)
    head = TreatmentHead("string", names, maximize)
    if not targets[0].is_named:
        head = TreatmentHead("int64", tuple(range(len(names))), maximize)
    elif all(map(_WHOLE.fullmatch, names)):
        head = TreatmentHead("int64", tuple(map(int, names)), maximize)
    return replace(training, rows=_policy_rows(training.rows, head, names))


@contextmanager
def with_estimated_rewards(
    training: TrainingData, head: TreatmentHead, estimate: Estimate, runner: Runner
) -> Iterator[TrainingData]:
    """A copy in memory of rows with `treatments`, whose one reward becomes one per treatment."""
    rows, more = training.rows, {} if training.fold is None else {"fold": training.fold}
    [outcome] = rows.targets["rewards"]
    observed, carried = observe(rows, outcome, training.columns, head, **more)
    with runner.time_share(_ESTIMATION_SHARE):
        rewards, table = estimate(observed, runner), observed.features
    names = [f"__duckopt_reward_{index}" for index in range(len(head.labels))]
    added = dict(zip(names, np.ascontiguousarray(rewards.T), strict=True))
    added |= {} if rows.weight is None else {"__duckopt_weight": observed.weights}
    added |= {} if rows.group is None else {"__duckopt_group": observed.groups}
    for name, values in added.items():
        table = table.append_column(name, [values])
    table = table.append_column("__duckopt_fold", carried["fold"]) if more else table
    with open_source(table) as source:
        pairs = zip(head.labels, names, strict=True)
        copied = replace(
            rows,
            table=source.table,
            fetch=source.fetch,
            batches=source.batches,
            targets={"rewards": tuple(Target(label_text(t), source.table[n]) for t, n in pairs)},
            weight=None if rows.weight is None else source.table["__duckopt_weight"],
            group=None if rows.group is None else source.table["__duckopt_group"],
        )
        yield replace(
            training,
            source=source,
            rows=_policy_rows(copied, head, (outcome.name,)),
            fold=source.table["__duckopt_fold"] if more else None,
        )


def _holding_out(training: TrainingData, share: float, seed: int) -> TrainingData:
    """Set about a share of the rows aside. Equal rows go together, whatever their order."""
    rows = cast(PolicyRows, training.rows)
    values = [*map(training.columns.column, range(len(training.features))), *rewards_of(rows)]
    is_held = chance(values, training.source.dialect, _HOLDOUT_SALT + seed) < double(share)
    if rows.group is not None:
        [is_held] = group_tests(training, None, share, _HOLDOUT_SALT + seed)
    kept, held = rows.where(~is_held), rows.where(is_held)
    if not kept.n_rows or not held.n_rows:
        raise DuckoptError(f"There are too few different rows for an estimation_share of {share}.")
    return replace(
        training, rows=replace(kept, held_out=held), fold=rows.move(training.fold, kept.table)
    )
