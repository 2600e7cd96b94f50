"""The compiled losses against their formulas."""

import numpy as np
import pytest
from sklearn.metrics import mean_tweedie_deviance

import naive
from duckopt_udfs.common import losses
from duckopt_udfs.common.layout import new_lanes
from kernels.support import KINDS, loss_of


def costs(sums, *terms, matrix=None):
    """Of each column of sums."""
    lanes, count = new_lanes(len(sums)), sums.shape[1]
    lanes.sums[:, :count] = sums
    losses.leaf_costs(loss_of(list(terms), len(sums), matrix), lanes, count)
    return lanes.costs[:count]


@pytest.mark.parametrize("criterion", ["gini", "entropy", "misclassification"])
def test_class_costs(criterion):
    weights = np.random.default_rng(0).lognormal(0, 3, (4, 100))
    expected = [naive.leaf_loss(criterion, np.arange(4), lane) for lane in weights.T]
    assert costs(weights, (KINDS[criterion], 0, 4, 1, 0, 0)) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("power", [0, 1, 1.2, 1.5, 2])
def test_a_split_saves_what_it_saves_of_the_deviance(power):
    y, weights = np.random.default_rng(0).lognormal(size=(2, 30))
    parts = [slice(None), slice(10), slice(10, None)]
    sums = np.array([[weights[part].sum(), weights[part] @ y[part]] for part in parts]).T
    term = (losses.TWEEDIE, 0, 2, 2, power, 0) if power else (losses.SQUARED, 0, 2, 1, 0, 0)
    deviances = [
        weight
        * mean_tweedie_deviance(
            y[part], 0 * y[part] + total / weight, sample_weight=weights[part], power=power
        )
        for part, (weight, total) in zip(parts, sums.T, strict=True)
    ]
    assert costs(sums, term) @ [1, -1, -1] == pytest.approx(np.dot(deviances, [1, -1, -1]))


def test_terms_add_up_and_take_their_cheapest_action():
    random = np.random.default_rng(0)
    sums, matrix = random.normal(size=(3, 20)), random.normal(size=(5, 3))
    terms = (losses.CHEAPEST, 0, 2, 3, 0, 0), (losses.COST_MATRIX, 0, 3, 1, 1, 3)
    expected = 3 * sums[:2].min(axis=0) + (matrix[1:4] @ sums).min(axis=0)
    assert costs(sums, *terms, matrix=matrix) == pytest.approx(expected)


def test_a_prescription_is_the_best_treatment_with_enough_rows():
    random = np.random.default_rng(0)
    weights, means, rows = random.random((3, 50)), *random.integers(1, 9, (2, 3, 50))
    best = np.where(rows >= 6, means, np.inf).min(axis=0)
    outcome = np.where(best < np.inf, best * weights.sum(axis=0), (weights * means).sum(axis=0))
    expected = 0.3 * outcome - 0.7 * (weights * means**2).sum(axis=0)
    sums = np.r_[weights, weights * means, rows]
    assert costs(sums, (losses.PRESCRIPTION, 0, 9, 1, 0.3, 6)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (losses.MISCLASSIFICATION, [1, 0]),
        (losses.GINI, [2 * 0.75**2, 2 * 0.25**2]),
        (losses.ENTROPY, -np.log([0.25, 0.75])),
        (losses.SQUARED, [9, -6]),
    ],
)
def test_a_gradient_is_the_cost_of_a_unit_under_the_prediction(kind, expected):
    gradients, loss = np.zeros((1, 2)), loss_of([(kind, 0, 2, 1, 0, 0)], 2)
    losses.leaf_gradients(loss, new_lanes(2), np.array([[10.0, 30.0]]), gradients)
    assert gradients[0] == pytest.approx(expected, abs=1e-5)
