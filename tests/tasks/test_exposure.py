"""Counts over an exposure."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import mean_poisson_deviance

import duckopt
from duckopt import DuckoptError, OptimalTreeRegressor

LEARNERS = [
    OptimalTreeRegressor(criterion="poisson", max_depth=1, cp=0),
    duckopt.DecisionTreeRegressor(criterion="poisson", max_depth=1),
    duckopt.GradientBoostingRegressor(loss="poisson", max_leaf_nodes=2, max_depth=1),
]


@pytest.fixture
def policies():
    """The young claim three times as often. Long policies claim more, but at the same rate."""
    random = np.random.default_rng(0)
    young, long = random.random((2, 6000)) < 0.5
    years = np.where(long, 4, 0.25) * random.uniform(0.5, 1, 6000)
    claims = random.poisson(years * np.where(young, 0.6, 0.2))
    return pd.DataFrame({"young": young, "long": long, "years": years, "claims": claims})


@pytest.mark.parametrize("learner", LEARNERS, ids=lambda one: one.family)
def test_a_model_predicts_the_rate_and_is_measured_against_the_counts(policies, learner):
    rates = learner.fit(policies, "claims", exposure="years").predict(policies)
    assert rates == pytest.approx(np.where(policies.young, 0.6, 0.2), rel=0.15)
    metrics = dict(zip(*learner.evaluate(policies).to_pydict().values(), strict=True))
    deviance = mean_poisson_deviance(policies.claims, rates * policies.years)
    assert metrics["poisson_deviance"] == pytest.approx(deviance / policies.years.mean())


def test_each_leaf_has_its_exposure_and_claims(policies):
    tree = LEARNERS[0].fit(policies, "claims", exposure="years").refit_leaves(policies[:900])
    totals = policies[:900].groupby(tree.apply(policies[:900])).sum()
    rules = tree.rules().to_pandas()
    assert rules.exposure.tolist() == pytest.approx(totals.years.tolist())
    assert rules.total_claims.tolist() == pytest.approx(totals.claims.tolist())


def test_sql_and_arrays_give_the_same_rates(policies):
    x, expected = (
        policies[["young"]],
        LEARNERS[0].fit(policies, "claims", exposure="years").objective_,
    )
    tree = LEARNERS[0].with_params().fit(x, policies.claims, exposure=policies.years.to_numpy())
    assert 1 - tree.score(
        x, policies.claims, criterion="poisson", exposure=policies.years.to_numpy()
    ) == pytest.approx(expected)
    with duckopt.connect() as con:
        con.from_df(policies).create("policies")
        options = "exposure := 'years', criterion := 'poisson', max_depth := 1, cp := 0"
        [(objective,)] = con.sql(
            f"SELECT objective FROM duckopt_train('policies', 'claims', {options})"
        ).fetchall()
    assert objective == pytest.approx(expected)


@pytest.mark.parametrize(
    ("years", "message"), [(0, "exposure of 0"), (-1, "negative"), (None, "missing")]
)
def test_a_claim_needs_an_exposure(policies, years, message):
    policies.loc[policies.claims.idxmax(), "years"] = years
    with pytest.raises(DuckoptError, match=message):
        LEARNERS[0].fit(policies, "claims", exposure="years")


def test_counts_are_never_measured_against_rates(policies):
    tree = LEARNERS[0].fit(policies, "claims", exposure="years")
    with pytest.raises(DuckoptError, match="years"):
        tree.score(policies.drop(columns="years"))
    with pytest.raises(DuckoptError, match="for regression"):
        duckopt.OptimalTreeClassifier().fit(policies, "young", exposure="years")
