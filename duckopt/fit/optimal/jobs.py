"""Calls of the search kernel, in synchronous rounds."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from duckopt.fit.optimal.candidate_tree import CandidateTree
from duckopt.fit.optimal.checkpoints import Checkpoint
from duckopt.fit.runner import Runner
from duckopt_udfs.common.layout import NO_FEATURE, Ints, Problem
from duckopt_udfs.search.depth_two import Grid
from duckopt_udfs.search.local_search import improve, improve_formulas
from duckopt_udfs.search.workspace import (
    GREEDY_CUT,
    Effort,
    Job,
    Work,
    new_workspace,
    workspace_shape,
)

# A problem and its warm start.
Problems = tuple[Problem, Problem]


class JobSpec(NamedTuple):
    """One job: improve a draft, after giving its root an opening split if `feature` is set."""

    candidate: CandidateTree
    effort: Effort
    seed: int
    feature: int = NO_FEATURE
    quantile: float = GREEDY_CUT
    # Whether it runs even past the time limit.
    is_essential: bool = False


def _kernel(problem: Problem) -> Any:
    return improve if problem.cells.formulas is None else improve_formulas


class JobRunner:
    """Runs orders on a runner's threads, or takes their results from a journal."""

    def __init__(
        self, runner: Runner, checkpoint: Checkpoint | None = None, ignores_errors: bool = False
    ) -> None:
        self.runner, self.checkpoint, self._ignores_errors = runner, checkpoint, ignores_errors
        # Why each skipped job failed.
        self.failures: list[str] = []
        self._n_jobs = 0

    def run(self, problems: Problems, orders: Sequence[JobSpec]) -> list[CandidateTree]:
        """The results of the orders that there was time for, in the same order."""
        if orders and not _kernel(problems[0]).signatures:
            # Compiling on this thread lets Ctrl-C interrupt it.
            self._execute(problems, orders[0], np.ones(1, np.int64))
        numbered = list(enumerate(orders, self._n_jobs))
        self._n_jobs += len(orders)
        candidates = self.runner.map(lambda job: self._attempt(problems, *job), numbered)
        return [candidate for candidate in candidates if candidate is not None]

    def _attempt(self, problems: Problems, number: int, order: JobSpec) -> CandidateTree | None:
        halt = self.runner.abort if order.is_essential else self.runner.halt
        # Once the clock has cut a fit short, its jobs are no longer those of any other run.
        checkpoint = None if self.runner.was_cut_short else self.checkpoint
        if checkpoint and (known := checkpoint.get(number)):
            return known
        if halt[0]:
            return None
        try:
            candidate = self._execute(problems, order, halt)
        except Exception as error:
            if order.is_essential or not self._ignores_errors:
                raise
            self.failures.append(f"{type(error).__name__}: {error}")
            return None
        if checkpoint and not halt[0] and not self.failures:
            checkpoint.put(number, candidate)
        return candidate

    def _execute(self, problems: Problems, order: JobSpec, halt: Ints) -> CandidateTree:
        work, grid = self._workspace(problems[0])
        order.candidate.write(work.tree)
        job = Job(
            order.seed,
            order.feature,
            order.quantile,
            problems[1],
            order.effort,
            halt,
        )
        count = _kernel(problems[0])(problems[0], work, grid, job)
        return CandidateTree.read(work.tree, work.scratch.nodes[:count])

    def _workspace(self, problem: Problem) -> tuple[Work, Grid | None]:
        """This thread's buffers, kept for as long as problems fit them."""
        cells, local, shape = problem.cells, self.runner.local, workspace_shape(problem)
        size = (cells.codes.shape[1], problem.rules.max_depth)
        if getattr(local, "shape", None) != shape or any(map(int.__gt__, size, local.size)):
            local.shape, local.size, local.workspace = shape, size, new_workspace(problem)
        return local.workspace  # type: ignore[no-any-return]
