"""Calls of the search kernel, in synchronous rounds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from duckopt.fit.optimal.candidate_tree import CandidateTree
from duckopt.fit.optimal.checkpoints import Checkpoint
from duckopt.fit.runner import Runner
from duckopt_udfs.common.layout import NO_FEATURE, Ints, Problem
from duckopt_udfs.search.depth_two import Grid
from duckopt_udfs.search.local_search import improve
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
# Which searches this process has compiled: with formulas, or without.
_compiled: set[bool] = set()


class JobSpec(NamedTuple):
    """One job: improve a candidate, after giving its root an initial split if `feature` is set."""

    candidate: CandidateTree
    effort: Effort
    seed: int
    feature: int = NO_FEATURE
    quantile: float = GREEDY_CUT
    # Whether it runs even past the time limit, if only for a moment.
    is_essential: bool = False


class JobRunner:
    """Runs jobs on a runner's threads, or takes their results from a checkpoint."""

    def __init__(
        self, runner: Runner, checkpoint: Checkpoint | None = None, ignores_errors: bool = False
    ) -> None:
        self.runner, self.checkpoint, self._ignores_errors = runner, checkpoint, ignores_errors
        # Why each skipped job failed.
        self.failures: list[str] = []
        self._n_jobs = 0

    def run(self, problems: Problems, specs: Sequence[JobSpec]) -> list[CandidateTree]:
        """The results of the jobs that there was time for, in the same order."""
        has_formulas = problems[0].cells.formulas is not None
        if specs and has_formulas not in _compiled:
            # Compiling on this thread lets Ctrl-C interrupt it.
            self._execute(problems, specs[0], np.ones(1, np.int64))
            _compiled.add(has_formulas)
        numbered = list(enumerate(specs, self._n_jobs))
        self._n_jobs += len(specs)
        candidates = self.runner.map(lambda job: self._attempt(problems, *job), numbered)
        return [candidate for candidate in candidates if candidate is not None]

    def _attempt(self, problems: Problems, number: int, spec: JobSpec) -> CandidateTree | None:
        halt = self.runner.overdue if spec.is_essential else self.runner.halt
        # Once the clock has cut a fit short, its jobs are no longer those of any other run.
        checkpoint = None if self.runner.was_cut_short else self.checkpoint
        if checkpoint and (known := checkpoint.get(number)):
            return known
        if halt[0] and not spec.is_essential:
            return None
        try:
            candidate = self._execute(problems, spec, halt)
        except Exception as error:
            if spec.is_essential or not self._ignores_errors:
                raise
            self.failures.append(f"{type(error).__name__}: {error}")
            return None
        if checkpoint and not halt[0] and not self.failures:
            checkpoint.put(number, candidate)
        return candidate

    def _execute(self, problems: Problems, spec: JobSpec, halt: Ints) -> CandidateTree:
        work, grid = self._workspace(problems[0])
        spec.candidate.write(work.tree)
        job = Job(spec.seed, spec.feature, spec.quantile, problems[1], spec.effort, halt)
        count = improve(problems[0], work, grid, job)
        return CandidateTree.read(work.tree, work.scratch.nodes[:count])

    def _workspace(self, problem: Problem) -> tuple[Work, Grid | None]:
        """This thread's buffers, kept for as long as problems fit them."""
        cells, local, shape = problem.cells, self.runner.local, workspace_shape(problem)
        size = (cells.codes.shape[1], problem.rules.max_depth)
        if getattr(local, "shape", None) != shape or any(map(int.__gt__, size, local.size)):
            local.shape, local.size, local.workspace = shape, size, new_workspace(problem)
        return local.workspace  # type: ignore[no-any-return]
