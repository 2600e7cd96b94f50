"""Training on a table that has to be sampled, from a Parquet file to a fitted tree."""

import duckdb
import numpy as np

from harness import header, isolated, main, planted_parquet, row, timed

DEPTH = 5


def fit_duckopt(path):
    """The seconds that a fit takes with compiled kernels, and its errors on all rows."""
    import duckopt

    tree = duckopt.OptimalTreeClassifier(max_depth=DEPTH, cp=0, criterion="misclassification")
    tree.fit(duckdb.sql(f"FROM '{path}' LIMIT 200").to_arrow_table(), "y")
    _, seconds = timed(tree.fit, path, "y")
    query = f"SELECT count_if(y <> predicted_y) FROM ({tree.to_sql(str(path))})"
    return seconds, int(duckdb.sql(query).fetchall()[0][0])


def fit_lightgbm(path):
    """The same for one tree of LightGBM, whose leaves predict their majority."""
    import lightgbm
    import pyarrow.parquet as pq

    def fit():
        table = pq.read_table(path)
        features, labels = table.drop_columns("y"), table["y"].to_numpy()
        settings = {"objective": "binary", "max_depth": DEPTH, "num_leaves": 2**DEPTH}
        rows = lightgbm.Dataset(features, labels)
        return lightgbm.train(settings | {"verbose": -1}, rows, 1), features, labels

    (booster, features, labels), seconds = timed(fit)
    leaves = booster.predict(features, pred_leaf=True).ravel().astype(np.int64)
    counts = np.bincount(2 * leaves + labels, minlength=2 * 2**DEPTH).reshape(-1, 2)
    return seconds, int(counts.min(axis=1).sum())


def ten_million(options):
    """10 million rows of 20 doubles, depth 5. Target: half LightGBM's time, under 1 GB."""
    path = planted_parquet(options, 10_000_000)
    header("Tool", "Seconds", "Errors", "Peak GB")
    for name, fit in (("duckopt", fit_duckopt), ("LightGBM", fit_lightgbm)):
        (seconds, errors), peak = isolated(fit, path)
        row(name, seconds, f"{errors:,}", peak)


if __name__ == "__main__":
    main([ten_million])
