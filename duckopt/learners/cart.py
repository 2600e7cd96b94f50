"""CART: one greedy tree, pruned by cost and complexity."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from duckopt.errors import DuckoptError
from duckopt.learners.base.estimator import learner
from duckopt.learners.base.greedy import BINS, BINS_DOC, GreedyLearner
from duckopt.learners.base.learner import Classifier
from duckopt.learners.parameters.declaration import number, one_of, parameter, whole
from duckopt.model.model import Model
from duckopt.model.tree import Tree

if TYPE_CHECKING:
    from collections.abc import Sequence

    from duckopt.fit.greedy.cart import CartSettings, Grower
    from duckopt.fit.greedy.dataset import CodedRows
    from duckopt.fit.runner import Runner
    from duckopt.pushdown.training_data import TrainingData
    from duckopt.tasks.task import Task

CLASS_CRITERIA = one_of("gini", "entropy", "log_loss")
VALUE_CRITERIA = one_of("squared_error", "friedman_mse", "absolute_error", "poisson")
CRITERION_DOC = "The impurity that each split lowers."


class PruningPath(NamedTuple):
    """Arrays of the `ccp_alpha` at which the tree shrinks, and of its impurity from each on."""

    ccp_alphas: Any
    impurities: Any


@learner
class CartLearner(GreedyLearner):
    """A learner made of CART trees."""

    criterion: str = parameter("gini", CLASS_CRITERIA, CRITERION_DOC)
    splitter: str = parameter(
        "best", one_of("best", "random"), "Try every split of a feature, or one drawn at random."
    )
    min_weight_fraction_leaf: float = parameter(
        0.0, number(0, 0.5), "The least share of all weight in a leaf."
    )
    min_impurity_decrease: float = parameter(
        0.0, number(0), "The least fall in the whole tree's impurity that a split must bring."
    )
    ccp_alpha: float = parameter(
        0.0, number(0), "Prune the splits that lower the tree's impurity by no more than this each."
    )

    def _settings(self, rows: "CodedRows") -> "CartSettings":
        from duckopt.fit.greedy.cart import CartSettings

        growth = self._growth(rows)._replace(
            min_gain=float(self.min_impurity_decrease), is_random=self.splitter == "random"
        )
        share, alpha = float(self.min_weight_fraction_leaf), float(self.ccp_alpha)
        return CartSettings(growth, self._min_rows(rows.n_rows), share, alpha)

    def _grower(self, rows: "CodedRows", task: "Task", runner: "Runner") -> "Grower":
        from duckopt.fit.greedy.cart import Grower
        from duckopt.fit.greedy.impurities import impurity_for

        return Grower(rows, impurity_for(rows, task, self.criterion), self._settings(rows), runner)


@learner
class DecisionTreeLearner(CartLearner):
    """What the classification and the regression tree share."""

    family = "cart"

    max_bins: int | None = parameter(
        None, BINS, f"{BINS_DOC} None: every value within the cell budget, and 16,383 beyond."
    )
    max_surrogates: int = parameter(
        0, whole(0, 20), "How many other features may stand in where a split's own is missing."
    )

    def cost_complexity_pruning_path(
        self,
        data: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        features: "Sequence[str] | None" = None,
    ) -> PruningPath:
        """The `ccp_alphas` at which the full tree shrinks, and its `impurities` from each on."""
        from duckopt.fit.finalize.pruning import pruning_path

        unpruned = self.with_params(ccp_alpha=0.0)
        with unpruned._training(data, {"y": y}, sample_weight, features) as (training, runner):
            model, impurity = unpruned._fit_tree(training, runner)
        return PruningPath(*(one * impurity for one in pruning_path(model.trees[0])))

    def _settings(self, rows: "CodedRows") -> "CartSettings":
        if self.max_surrogates and (rows.table.forced >= 0).any():
            raise DuckoptError(
                "max_surrogates cannot go with a missingdatamode that fixes the side of missing "
                "values. Leave one of them out."
            )
        return replace(
            super()._settings(rows),
            max_surrogates=int(self.max_surrogates),
            keeps_bins=self.max_bins is not None,
        )

    def _train(self, training: "TrainingData", runner: "Runner") -> Model:
        return self._fit_tree(training, runner)[0]

    def _fit_tree(self, training: "TrainingData", runner: "Runner") -> tuple[Model, float]:
        """The model, and the impurity of all rows."""
        from duckopt.fit.finalize.pruning import objective
        from duckopt.fit.greedy.cart_in_engine import settle, stays_in_engine
        from duckopt.fit.greedy.dataset import code_cells
        from duckopt.pushdown.aggregation import aggregate

        task, is_sampled = self._task(training), False
        if stays_in_engine(training, task):
            task, rules = self._summed_task(training, task), self._feature_rules(training)
            cells = aggregate(training, task)
            rows = code_cells(cells, task, rules, self.max_bins and int(self.max_bins))
            from duckopt.fit.settings import warn_of_levels

            warn_of_levels(rows.features, rules)
            grower, is_sampled = self._grower(rows, task, runner), cells.is_sampled
            tree, impurity = settle(
                training, task, cells, grower, rules, self._grow(training, grower)[0]
            )
        else:
            rows = self._read(training, task, runner)
            tree, impurity = self._grow(training, self._grower(rows, task, runner))
        cp = float(self.ccp_alpha) / impurity if impurity else 0.0
        facts = {"objective": objective(tree, cp), "cp": cp, "sampled": is_sampled}
        parts = {"heads": task.heads, "trees": (tree,)}
        return self._finish(training, rows.features, runner, facts, **parts), impurity

    def _summed_task(self, training: "TrainingData", task: "Task") -> "Task":
        """The task whose sums give the criterion, for an engine to add up."""
        from duckopt.tasks.hinge import Hinge
        from duckopt.tasks.regression import Tweedie

        rows, [target] = training.rows, training.rows.targets["y"]
        if self.criterion == "poisson":
            return Tweedie(rows, target, 1.0)
        return Hinge(rows, target, 0.0) if self.criterion == "absolute_error" else task

    def _grow(self, training: "TrainingData", grower: "Grower") -> tuple[Tree, float]:
        """A tree of the grower's rows, and their impurity."""
        from duckopt.fit.greedy.cart import write
        from duckopt.fit.greedy.grower import Writer

        grower.runner.stage("Growing")
        grown = grower.grow_alone(int(self.random_state) % 2**64)
        writer = Writer(grower.rows.mappers, cuts_at_codes=False)
        tree = write(writer, grown, training.rows.weight_unit, is_alone=True)
        return tree, float(grown.figures.losses[0] / grown.figures.weights[0])


@learner
class DecisionTreeClassifier(Classifier, DecisionTreeLearner):
    """A classification tree, grown one best split at a time."""


@learner
class DecisionTreeRegressor(DecisionTreeLearner):
    """A regression tree, grown one best split at a time."""

    estimator_type = "regressor"
    task = "regression"

    criterion: str = parameter("squared_error", VALUE_CRITERIA, CRITERION_DOC)
