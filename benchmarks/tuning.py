"""Tuned trees against CART and other small trees, on held-out rows."""

import time

import numpy as np
import pandas as pd
from sklearn.metrics import d2_tweedie_score, r2_score, roc_auc_score
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import duckopt
from harness import CLASSIFICATION, header, load, load_frame, main, row, timed

TARGETS = {"credit": "Status", "churn": "churn"}
SPLITS = 3
NOISY = """adult arrests bank_marketing churn compas credit fico german hmeq king_county saratoga
    smokers taiwan titanic visits wages""".split()  # noqa: SIM905
# Left out of the experiments that chose the method.
SET_ASIDE = NOISY[2::3]


def tuned_cart(x, y, max_depth):
    """CART, with `ccp_alpha` chosen by five folds from 12 points along its pruning path."""
    cart = DecisionTreeClassifier(max_depth=max_depth, random_state=0)
    path = cart.cost_complexity_pruning_path(x, y).ccp_alphas.clip(0)
    alphas = [0, *np.geomspace(max(path[path > 0].min(), 1e-5), path.max(), 11)]
    return GridSearchCV(cart, {"ccp_alpha": alphas}, n_jobs=-1).fit(x, y).best_estimator_


def measure(model, x, y):
    is_binary = len(model.classes_) == 2
    auc = roc_auc_score(y, model.predict_proba(x)[:, 1]) if is_binary else np.nan
    return 100 * np.mean(model.predict(x) == y), model.get_n_leaves(), auc


def side_by_side(options, names, fit, cart_depth):
    columns = [
        f"{who} {what}"
        for what in ("accuracy", "leaves", "AUC", "seconds")
        for who in ("our", "CART")
    ]
    header("table", *columns)
    means = []
    for name in options.tables or names:
        frame = load_frame(options, name)
        y = frame.pop(TARGETS.get(name, "y")).to_numpy()
        dummies, figures = pd.get_dummies(frame).astype(float), []
        for seed in range(SPLITS):
            train, test = train_test_split(np.arange(len(y)), test_size=0.25, random_state=seed)
            ours, our_time = timed(fit, frame.iloc[train], y[train])
            cart, cart_time = timed(tuned_cart, dummies.iloc[train], y[train], cart_depth)
            figures.append(
                [
                    [*measure(ours, frame.iloc[test], y[test]), our_time],
                    [*measure(cart, dummies.iloc[test], y[test]), cart_time],
                ]
            )
        means.append(np.mean(figures, axis=0).T.ravel())
        row(name, *means[-1])
    row("mean", *np.nanmean(means, axis=0))


def depth_four(options):
    """Tuned up to depth 4, on 75/25 splits."""

    def fit(x, y):
        return duckopt.GridSearch(duckopt.OptimalTreeClassifier(), max_depth=[1, 2, 3, 4]).fit(x, y)

    side_by_side(options, CLASSIFICATION, fit, 4)


def defaults(options):
    """All defaults, against CART of depth up to 10."""

    def fit(x, y):
        return duckopt.OptimalTreeClassifier().fit(x, y)

    side_by_side(options, [*CLASSIFICATION, *TARGETS], fit, 10)


def noisy_splits(options, name):
    """Each 70/30 split of a noisy table. A class is 0 or 1, and an amount a float."""
    x = load_frame(options, f"noisy/{name}")
    y = x.pop("y").to_numpy()
    y = y if y.dtype == float else np.unique(y, return_inverse=True)[1]
    return [train_test_split(x, y, test_size=0.3, random_state=seed) for seed in range(SPLITS)]


def skill_and_auc(y, predictions):
    """Skill is 100 times the R squared of the prediction, or of the probability."""
    auc = np.nan if y.dtype == float else roc_auc_score(y, predictions)
    return 100 * r2_score(y, predictions), 100 * auc


def optimal_figures(split, **parameters):
    """The skill, AUC, leaves and CPU seconds of a tuned tree."""
    x, new, y, truth = split
    learner = duckopt.OptimalTreeRegressor if y.dtype == float else duckopt.OptimalTreeClassifier
    start = time.process_time()
    tree = learner(n_jobs=1, **parameters).fit(x, y)
    seconds = time.process_time() - start
    predictions = tree.predict(new) if y.dtype == float else tree.predict_proba(new)[:, 1]
    return *skill_and_auc(truth, predictions), tree.get_n_leaves(), seconds


def cart_figures(split):
    """The skill and AUC of CART with 16 leaves, each of at least the square root of the rows."""
    x, new, y, truth = split
    cart = duckopt.DecisionTreeRegressor(max_leaf_nodes=16, min_samples_leaf=int(len(x) ** 0.5))
    return skill_and_auc(truth, cart.fit(x, y * 1.0).predict(new))


def noisy_report(options, columns, figures):
    """A row per table and the means, from the `figures` of a table's splits."""
    header("table", *columns)
    means = {}
    for name in options.tables or NOISY:
        means[name] = np.mean(figures(noisy_splits(options, name)), axis=0)
        row(name, *means[name])
    table = pd.DataFrame(means, columns).T
    is_aside = table.index.isin(SET_ASIDE)
    for label, part in (
        ("set aside", table[is_aside]),
        ("others", table[~is_aside]),
        ("all", table),
    ):
        row(f"mean of {label}", *part.mean())
    for peer in (one for one in columns[1:] if one.endswith("skill")):
        print(f"\nAhead of the {peer} on {(table['skill'] > table[peer]).sum()} of {len(table)}.")


def against_cart(options, **parameters):
    # The first fit loads the kernels.
    optimal_figures(noisy_splits(options, "titanic")[0], **parameters)
    noisy_report(
        options,
        ["skill", "AUC", "leaves", "CPU seconds", "CART skill", "CART AUC"],
        lambda splits: [(*optimal_figures(s, **parameters), *cart_figures(s)) for s in splits],
    )


def noisy(options):
    """All defaults on the noisy tables, against CART with 16 leaves."""
    against_cart(options)


def eight_leaves(options):
    """At most 8 leaves on the noisy tables, against CART with 16."""
    against_cart(options, max_leaf_nodes=8)


def imodels_skills(split, n_leaves):
    """The skill of hierarchical shrinkage at two leaf minimums, and of FIGS at two sizes."""
    from imodels import FIGSRegressor, HSTreeRegressorCV

    x, new, y, truth = split
    dummies = pd.get_dummies(pd.concat([x, new])).astype(float)
    gaps = dummies.isna().loc[:, dummies.isna().any()]
    filled = np.c_[dummies.fillna(dummies[: len(x)].median()), gaps]
    peers = [
        HSTreeRegressorCV(
            DecisionTreeRegressor(max_leaf_nodes=n_leaves, min_samples_leaf=least, random_state=0),
            max_leaf_nodes=n_leaves,
        )
        for least in (1, int(len(x) ** 0.5))
    ]
    peers += [
        FIGSRegressor(max_rules=size, random_state=0) for size in (n_leaves // 2, n_leaves - 1)
    ]
    for peer in peers:
        peer.fit(filled[: len(x)], y * 1.0)
    bounds = (-np.inf, np.inf) if y.dtype == float else (0, 1)
    return [100 * r2_score(truth, one.predict(filled[len(x) :]).clip(*bounds)) for one in peers]


def small_trees(options):
    """All defaults against imodels with as many splits, or 15 if that is more.

    Each peer is given whichever of its two settings is better on a table's held-out rows.
    """

    def figures(splits):
        ours = np.array([optimal_figures(split) for split in splits])[:, [0, 2]]
        sizes = np.maximum(ours[:, 1], 16).astype(int).tolist()
        skills = np.mean(list(map(imodels_skills, splits, sizes)), axis=0)
        return [(*ours.mean(axis=0), skills[:2].max(), skills[2:].max())]

    noisy_report(options, ["skill", "leaves", "shrinkage skill", "FIGS skill"], figures)


def claims(options):
    """Claim counts over an exposure with 16 leaves: the share of the Poisson deviance saved."""
    header("split", "ours", "leaves", "CART")
    frame = load_frame(options, "motor_claims")
    for seed in range(SPLITS):
        train, test = train_test_split(frame, test_size=0.3, random_state=seed)
        ours = duckopt.OptimalTreeRegressor(criterion="poisson", max_leaf_nodes=16)
        cart = duckopt.DecisionTreeRegressor(
            criterion="poisson", max_leaf_nodes=16, min_samples_leaf=int(len(train) ** 0.5)
        )
        saved = [
            100
            * d2_tweedie_score(
                test.nclaims / test.expo,
                one.fit(train, "nclaims", exposure="expo").predict(test),
                sample_weight=test.expo,
                power=1,
            )
            for one in (ours, cart)
        ]
        row(seed, saved[0], ours.get_n_leaves(), saved[1])


def cost(options):
    """Tuning depths 1 to 5 and cp on one holdout, against one fit at depth 5."""
    duckopt.OptimalTreeClassifier(max_depth=2).fit(*load(options, "bank"))
    header("table", "tuning seconds", "one fit seconds", "ratio")
    totals = np.zeros(2)
    for name in options.tables or CLASSIFICATION:
        x, y = load(options, name)
        grid = duckopt.GridSearch(duckopt.OptimalTreeClassifier(), max_depth=range(1, 6))
        _, tuning = timed(grid.fit, x, y, validation=0.3)
        _, single = timed(duckopt.OptimalTreeClassifier(max_depth=5, cp=0).fit, x, y)
        row(name, tuning, single, tuning / single)
        totals += (tuning, single)
    row("total", *totals, totals[0] / totals[1])


if __name__ == "__main__":
    main([noisy, eight_leaves, small_trees, claims, depth_four, defaults, cost])
