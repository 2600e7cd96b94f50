"""A small table, and short ways to call the SQL functions on it."""

import duckopt

QUICK = "max_depth := 2, cp := 0.01, ls_num_tree_restarts := 4"


ROWS = """SELECT i % 10 AS x, ['a', 'b', 'c'][1 + i % 3] AS c, (i % 10 > 3 OR i % 3 = 0) AS y
    FROM range(90) r(i)"""


def quick_tree():
    return duckopt.OptimalTreeClassifier(max_depth=2, cp=0.01, ls_num_tree_restarts=4)


def value(con, query, parameters=None):
    [(result,)] = con.execute(query, parameters).fetchall()
    return result


def trained(con, source, target="y", options=QUICK):
    return value(con, f"SELECT model FROM duckopt_train('{source}', '{target}', {options})")
