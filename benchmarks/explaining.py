"""Reports: python benchmarks/explaining.py [page] [reasons] [ensemble] [monitoring]"""

from functools import partial

import duckdb

import duckopt
from harness import header, main, planted_parquet, row, timed

N_ROWS = 10_000_000


def _tree(options, depth):
    """A full tree: greedy splits keep finding something in the noise."""
    learner = duckopt.DecisionTreeClassifier(max_depth=depth, min_samples_leaf=20)
    return learner.fit(planted_parquet(options, 200_000), "y")


def page(options):
    """seconds to write the page and the picture"""
    header("leaves", "write_html", "of which SQL", "plot to SVG", "page MB")
    rows, path = planted_parquet(options, 200_000), options.scratch / "tree.html"
    for n_leaves in (16, 256, 1024):
        tree = duckopt.DecisionTreeClassifier(max_leaf_nodes=n_leaves).fit(rows, "y")
        _, whole = timed(tree.write_html, path, repeat=2)
        _, sql = timed(tree.to_sql, "source", repeat=2)
        _, picture = timed(tree.plot, options.scratch / "tree.svg", repeat=2)
        row(tree.get_n_leaves(), whole, sql, picture, path.stat().st_size / 1e6)


def reasons(options):
    """seconds for 10 million rows of 20 doubles in Parquet, with every output column produced"""
    header("leaves", "result", "duckopt_predict", "duckopt_explain", "ratio")
    source, target = planted_parquet(options, N_ROWS), options.scratch / "explained.parquet"
    uses = {
        "Arrow batches": lambda con, query: sum(map(len, con.sql(query).to_arrow_reader(10**5))),
        "Parquet file": lambda con, query: con.execute(f"COPY ({query}) TO '{target}'"),
    }
    with duckopt.connect() as con:
        tree = _tree(options, 5)
        con.execute("CREATE TABLE tree AS SELECT ?::JSON AS model", [tree.to_json()])
        for name, use in uses.items():
            predict, explain = (
                timed(use, con, f"FROM duckopt_{function}('tree', '{source}')", repeat=3)[1]
                for function in ("predict", "explain")
            )
            row(tree.get_n_leaves(), name, predict, explain, explain / predict)
    target.unlink()


def monitoring(options):
    """seconds for 10 million rows of 20 doubles in a DuckDB table, by 24 months"""
    header("leaves", "call", "seconds", "times evaluate")
    with duckdb.connect() as con:
        source = planted_parquet(options, N_ROWS)
        month = "DATE '2024-01-01' + to_months((row_number() OVER () % 24)::INT)"
        con.execute(f"CREATE TABLE loans AS SELECT *, ({month})::DATE AS month FROM '{source}'")
        tree, rows = _tree(options, 5), con.table("loans")
        plain = timed(tree.evaluate, rows, repeat=3)[1]
        row(tree.get_n_leaves(), "evaluate", plain, 1.0)
        for method in (tree.evaluate, tree.calibration, tree.drift):
            seconds = timed(partial(method, by="month"), rows, repeat=3)[1]
            row(tree.get_n_leaves(), f"{method.__name__} by month", seconds, seconds / plain)


def ensemble(options):
    """seconds for 100,000 rows and 100 trees, against LightGBM's pred_contrib (TreeSHAP)"""
    import lightgbm

    frame = duckdb.read_parquet(str(planted_parquet(options, 200_000))).limit(100_000).df()
    target = frame.pop("y")
    own = duckopt.GradientBoostingClassifier(n_estimators=100, max_depth=4).fit(frame, target)
    peer = lightgbm.LGBMClassifier(n_estimators=100, max_depth=4, verbose=-1).fit(frame, target)
    header("predict_table", "explain", "explain_sql: compile", "and run", "LightGBM")
    query, compiling = timed(own.explain_sql, "frame")
    with duckdb.connect() as con:
        con.register("frame", frame)
        _, running = timed(lambda: con.sql(query).to_arrow_table())
    times = [timed(method, frame)[1] for method in (own.predict_table, own.explain)]
    row(*times, compiling, running, timed(peer.predict, frame, pred_contrib=True)[1])


if __name__ == "__main__":
    main([page, reasons, ensemble, monitoring])
