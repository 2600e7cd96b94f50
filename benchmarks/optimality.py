"""The search against the best open solvers of optimal trees, at cp 0 and with default settings."""

import numpy as np

import duckopt
from harness import CLASSIFICATION, REGRESSION, header, load, main, row, timed


def fit_classifier(depth, x, y):
    tree = duckopt.OptimalTreeClassifier(max_depth=depth, cp=0, criterion="misclassification")
    return tree.fit(x, y)


def errors(model, x, y):
    return int((model.predict(x) != y).sum())


def exact(options):
    """Depth 3, against pycontree, which proves the optimum."""
    from pycontree import ConTree

    fit_classifier(3, *load(options, "bank"))
    header("table", "our errors", "optimum", "our seconds", "pycontree seconds")
    results = []
    for name in options.tables or CLASSIFICATION:
        x, y = load(options, name)
        ours, our_time = timed(fit_classifier, 3, x, y)
        peer, peer_time = timed(ConTree(max_depth=3).fit, x, y)
        results.append((errors(ours, x, y), errors(peer, x, y), our_time, peer_time))
        row(name, *results[-1])
    our_errors, optima, our_times, peer_times = np.array(results).T
    row("total", int(our_errors.sum()), int(optima.sum()), our_times.sum(), peer_times.sum())
    print(
        f"\nOptimal on {(our_errors == optima).sum()}, at most {(our_errors - optima).max():.0f} "
        f"errors over, and {peer_times.sum() / our_times.sum():.0f} times faster."
    )


def anytime(options):
    """Depths 3 to 5, against anytime ConTree with ten times our time."""
    from pytrees import ConTreeClassifier

    fit_classifier(3, *load(options, "bank"))
    header("table", "depth", "our errors", "ConTree errors", "our seconds")
    results = []
    for name in options.tables or CLASSIFICATION:
        x, y = load(options, name)
        for depth in (3, 4, 5):
            ours, seconds = timed(fit_classifier, depth, x, y)
            peer = ConTreeClassifier(
                max_depth=depth, use_lds=True, sort_by_heuristic=True, max_time=10 * seconds
            )
            results.append((errors(ours, x, y), errors(peer.fit(x, y), x, y)))
            row(name, depth, *results[-1], seconds)
    ours, peers = np.array(results).T
    print(
        f"\nNo more errors on {(ours <= peers).sum()} of {len(ours)}, fewer on "
        f"{(ours < peers).sum()}. In total {ours.sum()} against {peers.sum()}."
    )


def regression(options):
    """Depth 4, against pystreed with 20 thresholds."""
    from pystreed import STreeDRegressor

    duckopt.OptimalTreeRegressor(max_depth=2, cp=0).fit(*load(options, "airfoil"))
    header("table", "our MSE", "pystreed MSE", "our seconds", "pystreed seconds")
    totals = np.zeros(2)
    for name in options.tables or REGRESSION:
        x, y = load(options, name)
        models = [
            duckopt.OptimalTreeRegressor(max_depth=4, cp=0),
            STreeDRegressor(max_depth=4, cost_complexity=0.0, n_thresholds=20),
        ]
        seconds = [timed(model.fit, x, y)[1] for model in models]
        row(name, *(float(np.mean((model.predict(x) - y) ** 2)) for model in models), *seconds)
        totals += seconds
    print(f"\n{totals[1] / totals[0]:.0f} times faster in total.")


if __name__ == "__main__":
    main([exact, anytime, regression])
