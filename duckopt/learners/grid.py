"""Choosing a learner's parameters on held-out rows."""

import itertools
from collections.abc import Sequence
from typing import Any, Self

from duckopt.errors import DuckoptError
from duckopt.learners.base.learner import Learner
from duckopt.learners.parameters.declaration import check, is_list, whole

_MAX_POINTS = 10_000


class GridSearch:
    """Tries every combination of the given values, and fits the best on all rows.

    An optimal learner also tunes, at each point, a `cp` or `max_depth` that is left as None. Once
    fitted, a search has the methods and attributes of its `best_estimator_`.
    """

    best_estimator_: Learner
    best_params_: dict[str, Any]
    # An Arrow table, with a row per point: its parameters, `validation_loss` and `rank`.
    results_: Any

    def __init__(self, learner: Learner, **grid: Any) -> None:
        self.learner, self.grid = learner, grid

    def fit(
        self,
        data: Any,
        *targets: Any,
        validation: Any = None,
        validation_criterion: str | None = None,
        **arguments: Any,
    ) -> Self:
        """Takes what the learner's `fit` does, and the rows to validate on.

        `validation` is a share to hold out, a column's name, a second table, or a tuple of a second
        table and its targets. By default a small table gets five folds and a large one a holdout.
        """
        from duckopt.fit.tuning.grid import search

        options = {"validation": validation, "validation_criterion": validation_criterion}
        return self._keep(*search(self, data, targets, arguments, options))

    def fit_cv(
        self,
        data: Any,
        *targets: Any,
        n_folds: int = 5,
        validation_criterion: str | None = None,
        **arguments: Any,
    ) -> Self:
        """As `fit`, by cross-validation."""
        from duckopt.fit.tuning.grid import search

        check("n_folds", n_folds, whole(2, 100))
        options = {"n_folds": n_folds, "validation_criterion": validation_criterion}
        return self._keep(*search(self, data, targets, arguments, options))

    def _keep(self, best: Learner, parameters: dict[str, Any], results: Any) -> Self:
        self.best_estimator_, self.best_params_, self.results_ = best, parameters, results
        return self

    def candidates(self) -> Sequence[Learner]:
        """An unfitted learner per point of the grid."""
        if not isinstance(self.learner, Learner):
            raise DuckoptError(f"GridSearch takes one of duckopt's learners, not {self.learner!r}.")
        axes = [list(values) if is_list(values) else [values] for values in self.grid.values()]
        points = list(itertools.islice(itertools.product(*axes), _MAX_POINTS + 1))
        if not 0 < len(points) <= _MAX_POINTS:
            raise DuckoptError(f"A grid must have 1 to {_MAX_POINTS:,} points.")
        found = [self.learner.with_params(**dict(zip(self.grid, p, strict=True))) for p in points]
        for candidate in found:
            candidate.check_params()
        return found

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The learner and the grid. With `deep`, also the learner's own parameters."""
        inner = self.learner.get_params().items() if deep else ()
        return {"learner": self.learner, **self.grid, **{f"learner__{k}": v for k, v in inner}}

    def set_params(self, **parameters: Any) -> Self:
        """Change the learner, its parameters (`learner__name`) or the grid."""
        self.learner = parameters.pop("learner", self.learner)
        for name, value in parameters.items():
            if name.startswith("learner__"):
                self.learner.set_params(**{name.removeprefix("learner__"): value})
            else:
                self.grid[name] = value
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in ("learner", "best_params_", "results_"):
            raise AttributeError(name)
        if name == "best_estimator_":
            raise AttributeError("This GridSearch is not fitted yet: call fit first.")
        if "best_estimator_" in vars(self):
            return getattr(self.best_estimator_, name)
        return getattr(self.learner.with_params(), name)

    def __sklearn_tags__(self) -> Any:
        return self.learner.__sklearn_tags__()

    def __repr__(self) -> str:
        axes = "".join(f", {name}={values!r}" for name, values in self.grid.items())
        return f"GridSearch({self.learner!r}{axes})"

    def __str__(self) -> str:
        return str(self.best_estimator_) if "best_estimator_" in vars(self) else repr(self)
