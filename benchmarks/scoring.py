"""Scoring: arrays beside scikit-learn, small frames, and SQL beside a CASE written by hand."""

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn import ensemble, tree

import duckopt
from harness import header, main, planted_parquet, row, timed

N_FITTED = 20_000


def planted(options, n_rows):
    """A matrix of 20 doubles, and a class."""
    frame = duckdb.read_parquet(str(planted_parquet(options, 1_200_000))).limit(n_rows).df()
    target = frame.pop("y").to_numpy()
    return np.ascontiguousarray(frame.to_numpy()), target


def models(matrix, target):
    """Each kind of model, fitted, with scikit-learn's nearest one."""
    matrix, target = matrix[:N_FITTED], target[:N_FITTED]
    quick = {"max_depth": 5, "cp": 0, "ls_num_tree_restarts": 4}
    shallow = quick | {"max_depth": 3, "ls_num_tree_restarts": 1}
    pairs = {
        "optimal tree, depth 5": (
            duckopt.OptimalTreeClassifier(**quick),
            tree.DecisionTreeClassifier(max_depth=5),
        ),
        "optimal regression tree, depth 5": (
            duckopt.OptimalTreeRegressor(**quick),
            tree.DecisionTreeRegressor(max_depth=5),
        ),
        "hyperplanes, depth 3": (
            duckopt.OptimalTreeClassifier(**shallow, hyperplane_config={"sparsity": "all"}),
            tree.DecisionTreeClassifier(max_depth=3),
        ),
        "linear leaves, depth 3": (
            duckopt.OptimalTreeRegressor(**shallow, regression_features=duckopt.All()),
            tree.DecisionTreeRegressor(max_depth=3),
        ),
        "CART, no depth limit": (duckopt.DecisionTreeClassifier(), tree.DecisionTreeClassifier()),
        "forest, 100 trees of depth 10": (
            duckopt.RandomForestClassifier(max_depth=10),
            ensemble.RandomForestClassifier(max_depth=10, max_samples=0.25, n_jobs=-1),
        ),
        "boosting, 100 trees of depth 6": (
            duckopt.GradientBoostingClassifier(max_depth=6),
            ensemble.HistGradientBoostingClassifier(
                max_depth=6, max_leaf_nodes=None, early_stopping=False
            ),
        ),
    }
    return {name: [one.fit(matrix, target) for one in pair] for name, pair in pairs.items()}


def arrays(options):
    """Targets: 1 million rows twice as fast as scikit-learn's tree, and one row no slower."""
    matrix, target = planted(options, 1_000_000)
    fitted = models(matrix, target)
    yardstick = next(iter(fitted.values()))[1]
    header("model", "1M rows, ms", "its peer", "one row, µs", "its peer", "scikit-learn's tree")
    for name, pair in fitted.items():
        many = [timed(one.predict, matrix, repeat=2)[1] * 1e3 for one in pair]
        single = [timed(one.predict, matrix[:1], repeat=50)[1] * 1e6 for one in (*pair, yardstick)]
        row(name, *many, *single)


def frames(options):
    """100 rows with a text column. Target: a few milliseconds."""
    matrix, target = planted(options, N_FITTED)
    frame = pd.DataFrame(matrix).add_prefix("x").assign(band=(matrix[:, 0] * 9).astype(int))
    frame["band"] = "band " + frame["band"].astype(str)
    inputs = [frame[:100], pa.table(frame[:100])]
    header("model", "pandas, ms", "Arrow, ms")
    for learner in (
        duckopt.DecisionTreeClassifier(max_depth=5),
        duckopt.GradientBoostingClassifier(max_depth=6),
    ):
        learner.fit(frame, target)
        row(repr(learner), *(timed(learner.predict, one, repeat=20)[1] * 1e3 for one in inputs))


def by_hand(nodes, index=0):
    """A classifier's tree as a person would write it."""
    node = nodes[index]
    if node.split is None:
        return str(node.choices[0])
    lower, upper = by_hand(nodes, index + 1), by_hand(nodes, node.upper)
    test = f"x{node.split.feature} <= {node.split.value}"
    return lower if lower == upper else f"CASE WHEN {test} THEN {lower} ELSE {upper} END"


def sql(options):
    """10 million rows, an optimal tree of depth 5. Target: within 1.1 times a CASE by hand."""
    path = planted_parquet(options, 10_000_000)
    fitted = duckopt.OptimalTreeClassifier(max_depth=5, cp=1e-4).fit(*planted(options, N_FITTED))
    case = by_hand(fitted.model_.trees[0].nodes)
    connection = duckdb.connect()
    connection.execute(f"CREATE VIEW in_file AS FROM '{path}'")
    connection.execute("CREATE TABLE in_table AS FROM in_file")

    def run(query):
        return connection.execute(f"SELECT sum(predicted_y) FROM ({query})").fetchall()

    header("source", "leaves", "to_sql, seconds", "by hand", "ratio")
    for source in ("in_file", "in_table"):
        ours, own = timed(run, fitted.to_sql(source), repeat=7)
        theirs, other = timed(run, f"SELECT *, {case} AS predicted_y FROM {source}", repeat=7)
        assert ours == theirs
        row(source, fitted.get_n_leaves(), own, other, own / other)


if __name__ == "__main__":
    main([arrays, frames, sql])
