"""The learners as scikit-learn estimators."""

import numpy as np
import pytest
import sklearn
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.feature_selection import SelectFromModel
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import duckopt


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["Classifier", "Regressor", "MultiClassifier", "MultiRegressor"])
def test_scikit_learns_checks_pass(name):
    kind = getattr(duckopt, f"OptimalTree{name}")
    learner = kind(max_depth=4, cp=0, ls_num_tree_restarts=2, n_jobs=1)
    results = check_estimator(learner, on_fail=None)
    assert {
        r["check_name"]: repr(r["exception"])[:400] for r in results if r["status"] == "failed"
    } == {}


def test_a_pipeline_cross_validates():
    steps = make_pipeline(StandardScaler(), duckopt.OptimalTreeClassifier(max_depth=2, cp=0))
    assert cross_val_score(steps, *load_iris(return_X_y=True), scoring="roc_auc_ovr").mean() > 0.9


def small(**parameters):
    return duckopt.OptimalTreeClassifier(**{"max_depth": 2, "cp": 0.01} | parameters)


def test_the_data_may_be_passed_as_x():
    x, y = load_iris(return_X_y=True)
    tree = small().fit(X=x, y=y)
    assert tree.score(X=x, y=y) == (tree.predict(X=x) == y).mean() == 0.96
    assert duckopt.GridSearch(small(), minbucket=[2]).fit(X=x, y=y).score(x, y) == 0.96


@pytest.mark.parametrize("kind", [duckopt.OptimalTreeClassifier, duckopt.RandomForestClassifier])
@pytest.mark.parametrize("state", [None, np.random.RandomState(1), np.random.default_rng(1)])
def test_any_random_state_repeats_and_is_saved_as_a_seed(kind, state):
    x, y = load_iris(return_X_y=True)
    fitted = kind(max_depth=2, random_state=state).fit(x, y)
    assert duckopt.from_json(fitted.to_json()).fit(x, y).to_json() == fitted.to_json()


def test_a_clone_keeps_the_model_that_it_is_to_start_from():
    x, y = load_iris(return_X_y=True)
    warm = duckopt.OptimalTreeClassifier(warm_start=small().fit(x, y))
    assert clone(warm).fit(x, y).to_json() == warm.fit(x, y).to_json()


class Shallow(duckopt.OptimalTreeClassifier):
    def __init__(self, levels=1, cp=0.0):
        super().__init__(max_depth=levels, cp=cp)
        self.levels = levels


def test_a_subclass_clones_searches_and_saves():
    x, y = load_iris(return_X_y=True)
    assert clone(Shallow(2)).get_params() == {"levels": 2, "cp": 0.0}
    fitted = duckopt.GridSearch(Shallow(2), minbucket=[1, 70]).fit(x, y).best_estimator_
    assert fitted.get_depth() == 2
    assert (duckopt.from_json(fitted.to_json()).predict(x) == fitted.predict(x)).all()


def test_metadata_routing_passes_weights_and_groups():
    x, y = load_iris(return_X_y=True)
    metadata = {"sample_weight": (y > 0) * 1.0, "groups": np.arange(150) % 6}
    with sklearn.config_context(enable_metadata_routing=True):
        tree = small().set_fit_request(sample_weight=True).set_score_request(sample_weight=False)
        search = GridSearchCV(tree, {"max_depth": [2]}, cv=GroupKFold(2)).fit(x, y, **metadata)
    assert search.classes_.tolist() == [1, 2]


@pytest.mark.parametrize("learner", [small(), duckopt.RandomForestClassifier(oob_importance=True)])
def test_importances_line_up_with_the_columns_of_the_data(learner):
    x, y = load_iris(return_X_y=True, as_frame=True)
    x.insert(0, "customer_id", range(150))
    selector = SelectFromModel(learner, max_features=1).fit(x, y)
    fitted = selector.estimator_
    assert fitted.feature_names_in_.tolist() == list(x.columns)
    assert (fitted.n_features_in_, fitted.feature_importances_[0]) == (5, 0)
    assert len(getattr(fitted, "oob_importances_", x.columns)) == 5
    assert selector.get_feature_names_out()[0].startswith("petal")
