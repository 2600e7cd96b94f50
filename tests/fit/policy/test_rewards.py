import numpy as np
import pytest
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline

import duckopt
from duckopt import DuckoptError, RewardEstimator
from duckopt import OptimalTreePolicyMaximizer as Maximizer
from trials import planted, trial

LINEAR = {"outcome_estimator": LinearRegression(), "propensity_estimator": LogisticRegression()}


@pytest.fixture(scope="module")
def frame():
    return trial(2000)


def test_each_method_follows_its_formula(frame):
    def rewards(method):
        estimator = RewardEstimator(method=method, propensity_floor=0.2, **LINEAR)
        return estimator.fit_predict(frame, "given", "health").to_numpy(), estimator

    robust, estimator = rewards("doubly_robust")
    fitted, health = estimator.predicted_outcomes_, frame[["health"]].to_numpy()
    was_given = frame[["given"]].to_numpy() == estimator.treatments_
    factors = was_given / np.maximum(estimator.propensities_, 0.2)
    assert estimator.propensities_[was_given].min() < 0.2
    assert robust == pytest.approx(fitted + factors * (health - fitted))
    assert rewards("direct_method")[0] == pytest.approx(fitted)
    assert rewards("inverse_propensity_weighting")[0] == pytest.approx(factors * health)


def test_either_model_may_be_wrong_but_not_both(frame):
    rows = frame.assign(illness=frame.illness > 0.5)

    def effect(**wrong):
        rewards = RewardEstimator(**LINEAR | wrong).fit_predict(rows, "given", "health")
        return (rewards.drug - rewards.placebo).mean()

    flat, even = (
        {"outcome_estimator": DummyRegressor()},
        {"propensity_estimator": DummyClassifier()},
    )
    assert [effect(**flat), effect(**even)] == pytest.approx([-0.2, -0.2], abs=0.1)
    assert effect(**flat, **even) < -1.5


def test_no_row_is_predicted_by_a_model_that_saw_it(frame):
    estimator = RewardEstimator(method="direct_method", outcome_estimator=KNeighborsRegressor(1))
    rewards = estimator.fit_predict(frame, "given", "health")
    assert not (rewards.to_numpy() == frame[["health"]].to_numpy()).any()


def test_row_order_changes_nothing_and_any_feature_is_encoded(frame):
    rows = frame.assign(
        ward=np.where(frame.noise > 0.9, None, np.where(frame.noise > 0.5, "a", "b")),
        marker=frame.marker.where(frame.noise > 0.1),
        cured=frame.health > -1,
    ).drop(columns="health")
    estimator = RewardEstimator(**LINEAR | {"outcome_estimator": LogisticRegression()})
    weights = 1 + frame.noise.to_numpy()
    rewards = estimator.fit_predict(rows, "given", "cured", weights)
    assert 0 < estimator.predicted_outcomes_.min() < estimator.predicted_outcomes_.max() < 1
    assert estimator.fit_predict(rows[::-1], "given", "cured", weights[::-1])[::-1].equals(rewards)


def test_a_pipeline_can_read_the_columns_by_name(frame):
    model = make_pipeline(make_column_transformer(("passthrough", ["illness"])), LinearRegression())
    options = {"method": "direct_method", "outcome_estimator": model, "encode_features": False}
    rewards = RewardEstimator(**options).fit_predict(frame, "given", "health", np.ones(2000))
    assert np.corrcoef(rewards.drug, frame.illness)[0, 1] < -0.99


def test_bad_input_is_named(frame):
    with pytest.raises(DuckoptError, match="every row needs a treatment, an outcome"):
        RewardEstimator().fit_predict(frame.where(frame.noise > 0.1), "given", "health")
    with pytest.raises(DuckoptError, match="'rare' was seen in only one row"):
        RewardEstimator().fit_predict(frame, ["rare", *frame.given[1:]], "health")
    with pytest.raises(DuckoptError, match="propensity_estimator must be a classifier"):
        RewardEstimator(propensity_estimator=LinearRegression()).fit_predict(
            frame, "given", "health"
        )
    estimator = RewardEstimator(outcome_estimator=KNeighborsRegressor())
    with pytest.raises(DuckoptError, match="KNeighborsRegressor takes no sample_weight"):
        estimator.fit_predict(frame, "given", "health", "noise")


def test_a_doubly_robust_policy_finds_a_planted_rule_despite_confounding(frame):
    rewards = RewardEstimator(n_folds=2).fit_predict(frame, "given", "health")
    assert rewards.mean().to_dict() == pytest.approx({"drug": -1.7, "placebo": -1.5}, abs=0.12)
    tree = Maximizer(ls_num_tree_restarts=10).fit(frame, rewards)
    assert tree.feature_names_in_.tolist() == ["illness", "marker", "noise"]
    assert (tree.predict(frame) == planted(frame)).mean() > 0.98


def test_a_policy_estimates_its_own_rewards_and_its_value_on_other_rows(frame):
    rows = frame.assign(health=frame.health.where(frame.index > 1))
    tree = Maximizer(max_depth=1, cp=0).fit(rows, "health", treatments="given")
    tree, held = duckopt.from_json(tree.to_json()), trial(1000, seed=1)
    assert tree.model_.summary.n_rows_without_target == 2
    assert (tree.predict(held) == planted(held)).mean() > 0.98
    found = dict(zip(*tree.evaluate(held).to_pydict().values(), strict=True))
    assert found["value_lower_95"] < -1.1 < found["value_upper_95"]
    with pytest.raises(DuckoptError, match="'surgery', which was never seen in training"):
        tree.evaluate(held.replace("drug", "surgery"))
    with pytest.raises(DuckoptError, match="'drug' was never seen in these rows"):
        tree.evaluate(held.assign(given="placebo"))
