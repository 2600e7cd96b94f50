"""Treatment trees on simulations of known truth, beside econml's DRPolicyTree.

    python benchmarks/treatments.py --sizes 500 2000 --repeats 10

Regret is the mean outcome lost against the best treatment for each row. Coverage is that of the
95% intervals of `evaluate` on new rows.
"""

import argparse
import time
from collections import defaultdict

import numpy as np
import pandas as pd
from scipy.special import expit

import duckopt

FEATURES = list("abcde")


def even(x):
    return np.full(len(x), 0.5)


def linear(x):
    return x.a + 0.5 * x.b


def step(x):
    return np.where(x.c > 0.3, 0.5, -0.5)


# The chance of treatment 1, the outcome under treatment 0, and the effect of treatment 1.
SETTINGS = {
    "no_effect": (even, linear, lambda x: 0 * x.a),
    "constant_effect": (even, linear, lambda x: 0.3 + 0 * x.a),
    "subgroups": (even, linear, lambda x: np.where((x.c > -0.3) & (x.d > -0.3), 0.5, -0.5)),
    "linear_confounding": (lambda x: expit(1.5 * x.a), lambda x: -2 * x.a + 0.5 * x.b, step),
    "curved_confounding": (
        lambda x: expit(1.5 * np.abs(x.a) - 1.2),
        lambda x: np.sin(2 * x.b) - x.a**2,
        step,
    ),
    # A third treatment, which goes to 1% of the rows and harms all.
    "rare_arm": (even, linear, step),
    "poor_overlap": (lambda x: 0.5 * (x.a < 0.6), linear, lambda x: np.where(x.a < 0.6, 0.5, -2)),
}


def simulate(setting, n_rows, random):
    """The observed rows, and the expected outcome of every row under every treatment."""
    propensity, baseline, effect = SETTINGS[setting]
    x = pd.DataFrame(random.normal(size=(n_rows, len(FEATURES))), columns=FEATURES)
    given = (random.random(n_rows) < propensity(x)).astype(np.int64)
    given = np.where(np.arange(n_rows) < n_rows / 100, 2, given) if setting == "rare_arm" else given
    means = np.asarray(baseline(x))[:, None] + np.c_[np.zeros(n_rows), effect(x), -np.ones(n_rows)]
    return x.assign(z=given, y=means[np.arange(n_rows), given] + random.normal(size=n_rows)), means


def policy(rows):
    return duckopt.OptimalTreePolicyMaximizer(n_jobs=1).fit(rows, "y", treatments="z")


def prescription(rows):
    return duckopt.OptimalTreePrescriptionMaximizer(n_jobs=1).fit(rows, "z", "y")


def econml(rows, depth):
    """econml chooses its nuisance models among linear ones and forests, by cross-validation."""
    from econml.policy import DRPolicyTree

    tree = DRPolicyTree(
        max_depth=depth,
        min_samples_leaf=max(len(rows) // 20, 10),
        honest=False,
        cv=5,
        min_propensity=0.01,
        model_regression="auto",
        model_propensity="auto",
        random_state=0,
    )
    return tree.fit(rows.y.to_numpy(), rows.z.to_numpy(), X=rows[FEATURES].to_numpy())


LEARNERS = {
    "policy": policy,
    "prescription": prescription,
    "econml_depth_1": lambda rows: econml(rows, 1),
    "econml_depth_2": lambda rows: econml(rows, 2),
}


def coverage(model, new, means, chosen):
    """Whether the intervals of the value and the gain hold the truth."""
    metrics = dict(zip(*model.evaluate(new).to_pydict().values(), strict=True))
    value = means[np.arange(len(means)), chosen].mean()
    gain = value - means[:, model.nodes()[0].outputs["prescribed_treatment"]].mean()
    return {
        f"{name}_covered": metrics[f"{name}_lower_95"] - 1e-9
        <= truth
        <= metrics[f"{name}_upper_95"] + 1e-9
        for name, truth in (("value", value), ("gain", gain))
    }


def run(name, setting, n_rows, seed, checks_coverage):
    random = np.random.default_rng(seed)
    (rows, _), (new, _), (test, means) = (
        simulate(setting, size, random) for size in (n_rows, n_rows, 100_000)
    )
    start = time.process_time()
    try:
        model = LEARNERS[name](rows)
    except duckopt.DuckoptError:
        return {"refused": True}
    seconds = time.process_time() - start
    chosen = model.predict(test[FEATURES].to_numpy() if name.startswith("econml") else test)
    return {
        "refused": False,
        "regret": (means.max(axis=1) - means[np.arange(len(means)), chosen]).mean(),
        "advice_varies": len(set(chosen)) > 1,
        "cpu_seconds": seconds,
        **(coverage(model, new, means, chosen) if checks_coverage and name == "policy" else {}),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=SETTINGS)
    parser.add_argument("--learners", nargs="+", choices=LEARNERS, default=LEARNERS)
    parser.add_argument("--sizes", nargs="+", type=int, default=[500, 2_000, 20_000])
    parser.add_argument("--repeats", type=int, default=50)
    parser.add_argument("--coverage", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    for setting in options.settings:
        results = defaultdict(list)
        for size in options.sizes:
            for name in options.learners:
                for seed in range(options.repeats):
                    results[size, name].append(run(name, setting, size, seed, options.coverage))
        means = {key: pd.DataFrame(runs).astype(float).mean() for key, runs in results.items()}
        print(f"\n## {setting}\n\n{pd.DataFrame(means).T.round(3).to_string()}", flush=True)


if __name__ == "__main__":
    main()
