"""AdaBoost."""

from typing import TYPE_CHECKING

from msgspec.structs import replace

from duckopt.learners.base.estimator import learner
from duckopt.learners.base.greedy import DEPTH, DEPTH_DOC, N_ESTIMATORS
from duckopt.learners.base.learner import Classifier
from duckopt.learners.cart import CartLearner
from duckopt.learners.parameters.declaration import POSITIVE, parameter
from duckopt.model.model import Model

if TYPE_CHECKING:
    from duckopt.fit.runner import Runner
    from duckopt.pushdown.training_data import TrainingData


@learner
class AdaBoostClassifier(Classifier, CartLearner):
    """A weighted vote of small trees, each of which attends to the errors before it (SAMME)."""

    family = "adaboost"

    n_estimators: int = parameter(50, N_ESTIMATORS, "The most trees.")
    learning_rate: float = parameter(1.0, POSITIVE, "Scales what each tree adds.")
    max_depth: int | None = parameter(1, DEPTH, DEPTH_DOC)

    def _train(self, training: "TrainingData", runner: "Runner") -> Model:
        import numpy as np

        from duckopt.fit.greedy.adaboost import boost_by_weights

        task = self._task(training)
        grower = self._grower(self._read(training, task, runner), task, runner)
        rows, n_classes = grower.rows, task.heads[0].width
        trees, divisor, errors = boost_by_weights(
            grower,
            n_classes,
            int(self.n_estimators),
            float(self.learning_rate),
            int(self.random_state),
            training.rows.weight_unit,
        )
        sums = np.bincount(rows.targets.astype(np.int64), rows.weights)
        baseline = float(1 - sums.max() / sums.sum())
        return self._finish(
            training,
            rows.features,
            runner,
            {"objective": errors[-1] / (baseline or 1.0), "curves": {"train_loss": errors}},
            heads=(replace(task.heads[0], link="logistic" if n_classes == 2 else "softmax"),),
            trees=trees,
            is_ensemble=True,
            divisor=divisor,
        )
