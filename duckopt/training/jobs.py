"""Calls of the search kernel, in synchronous rounds."""

from collections.abc import Sequence
from typing import NamedTuple

from duckopt.training.drafts import Draft
from duckopt.training.runner import Runner
from duckopt_udfs.layout import NO_FEATURE, Problem
from duckopt_udfs.lookahead import Grid
from duckopt_udfs.search import improve
from duckopt_udfs.workspace import GREEDY_CUT, Effort, Job, Work, new_workspace

# A problem and its warm start.
Problems = tuple[Problem, Problem]


class Order(NamedTuple):
    """One job: improve a draft, after giving its root an opening split if `feature` is set."""

    draft: Draft
    effort: Effort
    seed: int
    feature: int = NO_FEATURE
    quantile: float = GREEDY_CUT
    # Whether it runs even past the time limit.
    is_essential: bool = False


class Crew:
    """Runs orders on a runner's threads."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner

    def run(self, problems: Problems, orders: Sequence[Order]) -> list[Draft]:
        """The results of the orders that there was time for, in the same order."""
        runner = self.runner
        if not improve.signatures:  # type: ignore[attr-defined]
            # Compiling on this thread lets Ctrl-C interrupt it.
            self._execute(problems, orders[0]._replace(is_essential=False), is_dry=True)

        def execute(order: Order) -> Draft | None:
            is_skipped = runner.halt[0] and not order.is_essential
            return None if is_skipped else self._execute(problems, order)

        return [draft for draft in runner.map(execute, orders) if draft is not None]

    def _execute(self, problems: Problems, order: Order, is_dry: bool = False) -> Draft:
        work, grid = self._workspace(problems[0])
        order.draft.write(work.tree)
        halt = self.runner.abort if order.is_essential else self.runner.halt
        job = Job(
            order.seed,
            order.feature,
            order.quantile,
            problems[1],
            order.effort,
            halt + 1 if is_dry else halt,
        )
        count = improve(problems[0], work, grid, job)
        return Draft.read(work.tree, work.scratch.nodes[:count])

    def _workspace(self, problem: Problem) -> tuple[Work, Grid]:
        """This thread's buffers, kept for as long as problems fit them."""
        cells, local = problem.cells, self.runner.local
        shape = (
            len(cells.codes),
            len(cells.slots),
            problem.loss.tallies.shape[1],
            cells.n_free.max(),
        )
        size = (cells.codes.shape[1], problem.rules.max_depth)
        if getattr(local, "shape", None) != shape or any(map(int.__gt__, size, local.size)):
            local.shape, local.size, local.workspace = shape, size, new_workspace(problem)
        return local.workspace  # type: ignore[no-any-return]
