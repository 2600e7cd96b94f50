"""The learners as scikit-learn estimators."""

import pytest
from sklearn.datasets import load_iris
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import duckopt


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", [duckopt.OptimalTreeClassifier, duckopt.OptimalTreeRegressor])
def test_scikit_learns_checks_pass(kind):
    learner = kind(max_depth=4, cp=0, ls_num_tree_restarts=2, n_jobs=1)
    results = check_estimator(learner, on_fail=None)
    assert {
        r["check_name"]: repr(r["exception"])[:400] for r in results if r["status"] == "failed"
    } == {}


def test_a_pipeline_cross_validates():
    steps = make_pipeline(StandardScaler(), duckopt.OptimalTreeClassifier(max_depth=2, cp=0))
    assert cross_val_score(steps, *load_iris(return_X_y=True), scoring="roc_auc_ovr").mean() > 0.9
