"""Tuned trees against scikit-learn's tuned CART, on held-out rows."""

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.tree import DecisionTreeClassifier

import duckopt
from harness import CLASSIFICATION, header, load, load_frame, main, row, timed

TARGETS = {"credit": "Status", "churn": "churn"}
SPLITS = 3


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
    main([depth_four, defaults, cost])
