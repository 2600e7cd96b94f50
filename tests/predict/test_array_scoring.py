"""One row, a few rows and many rows each have a way to be scored. All must agree with the SQL."""

import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
from msgspec.structs import replace

import duckopt
from duckopt.catalog.storage import from_model
from duckopt.model.schema import Input
from duckopt.model.splits import Hyperplane, MissingOnly, Subset, Threshold
from duckopt.model.tree import Node, Tree
from duckopt.predict.arrays import traversal
from paths import on_all_paths

NUMBERS = [-np.inf, -9.0, -1.0, -0.0, 0.1, np.nextafter(0.1, 1), 5.0, np.inf, np.nan, None]
ROWS = pa.table({"x": NUMBERS * 4, "level": [v for v in ("a", "b", "new", None) for _ in NUMBERS]})


def stump(split, lower, upper):
    return Tree((Node(split, 2, scores=lower), Node(scores=lower), Node(scores=upper)))


def ensemble(learner, trees, levels=("a", "b"), **changes):
    """A fitted learner's model, with other trees."""
    rows = pa.table({"x": [1.0, 2.0], "level": ["a", "b"], "y": [0, 1]})
    model = learner.fit(rows, "y").model_
    features = (
        replace(model.features[0], levels=(-9.0,)),
        replace(model.features[1], levels=levels),
    )
    return from_model(replace(model, trees=tuple(trees), features=features, **changes))


def test_every_kind_of_split_scores_alike_at_every_size(con, monkeypatch):
    splits = [
        split
        for up in (False, True)
        for split in (
            Threshold(0, 0.1, up),
            Threshold(0, 0, up, (-9.0,)),
            MissingOnly(0, up),
            MissingOnly(0, up, (-9.0,)),
            Subset(0, (-9.0,), up),
            Subset(1, ("b",), up),
        )
    ]
    trees = [stump(split, (0.1,), (2.0**place,)) for place, split in enumerate(splits)]
    fitted = ensemble(duckopt.GradientBoostingRegressor(n_estimators=1), trees)
    con.from_arrow(ROWS).create("t")
    expected = on_all_paths(fitted, con, "t")["predicted_y"]
    assert [fitted.predict(ROWS[row : row + 1])[0] for row in range(len(ROWS))] == expected
    monkeypatch.setattr(traversal, "COMPILED_STEPS", 0)
    many = pa.concat_tables([ROWS] * (traversal.COMPILED_ROWS // len(ROWS)))
    assert fitted.predict(many).tolist() == expected * (len(many) // len(ROWS))
    assert fitted.predict(ROWS[:0]).shape == (0,)


@pytest.mark.parametrize("kind", ["float64", "float32", "int32"])
def test_a_large_matrix_scores_as_its_parts_do(kind):
    matrix = (np.random.default_rng(0).normal(size=(40_000, 3)) * 9).astype(kind)
    target = np.digitize(matrix.sum(axis=1), [-5, 5])
    fitted = duckopt.RandomForestClassifier(n_estimators=11, max_depth=10).fit(
        matrix[:900], target[:900]
    )
    shares = fitted.predict_proba(matrix)
    assert (shares[-3_000:] == fitted.predict_proba(matrix[-3_000:])).all()
    assert (shares[:1] == fitted.predict_proba(matrix[:1])).all()


def test_many_rows_go_through_planes_and_linear_leaves_as_few_do():
    random = np.random.default_rng(0)
    matrix = np.where(random.random((500_000, 7)) < 0.03, np.nan, random.normal(size=(500_000, 7)))
    inputs = tuple(Input(feature, fill=0.3) for feature in range(7))
    leaves = [
        Node(scores=(0.1,), choices=(0,), slopes=((0.0,) * zeros + (0.7,) * (7 - zeros),))
        for zeros in (0, 3, 7)
    ]
    plane = Hyperplane(inputs[:5], (0.3, -1.0, 2.0, 0.1, 1.0), 0.2, True, 1.0, (0.2,) * 5)
    forks = [
        replace(leaves[0], split=s, upper=u) for s, u in ((plane, 4), (Threshold(6, 0, False), 3))
    ]
    model = duckopt.DecisionTreeRegressor().fit(matrix[:9], np.arange(9.0)).model_
    fitted = from_model(replace(model, trees=(Tree((*forks, *leaves)),), inputs=inputs))
    predicted = fitted.predict(matrix)
    assert predicted[-2_000:].tolist() == fitted.predict(matrix[-2_000:]).tolist()
    assert predicted[:30].tolist() == [fitted.predict(row[None])[0] for row in matrix[:30]]


def test_ten_trees_voting_five_to_five_give_the_first_class(con):
    votes = [(0.0, 1.0), (1.0, 0.0)] * 5
    trees = [stump(Threshold(0, 0.1, False), vote, vote[::-1]) for vote in votes]
    fitted = ensemble(duckopt.RandomForestClassifier(n_estimators=10), trees)
    con.from_arrow(ROWS).create("t")
    scored = on_all_paths(fitted, con, "t")
    assert (set(scored["predicted_y"]), set(scored["proba_1"])) == ({0}, {0.5})
    assert fitted.predict(ROWS[:1]).tolist() == [0]


def test_1500_stumps_and_2000_levels_run_with_default_settings(con):
    levels = ("a", "b", *(f"l{index}" for index in range(3_998)))
    sizes = np.logspace(-9, 6, 1_500).tolist()
    trees = [stump(Threshold(0, i / 300, i % 2 == 0), (v,), (-v,)) for i, v in enumerate(sizes)]
    trees.append(stump(Subset(1, levels[::2], False), (0.0,), (1e6,)))
    fitted = ensemble(duckopt.GradientBoostingRegressor(n_estimators=1), trees, levels)
    con.from_arrow(ROWS).create("t")
    scored = con.sql(fitted.to_sql("t")).to_arrow_table()["predicted_y"]
    assert scored.type == pa.float64()
    assert scored.to_pylist() == fitted.predict(ROWS).tolist()


def test_a_model_too_large_to_read_back_is_not_written(monkeypatch):
    tree = duckopt.DecisionTreeClassifier().fit([[0], [1]], [0, 1])
    monkeypatch.setattr("duckopt.model.serial.MAX_MODEL_BYTES", 100)
    with pytest.raises(duckopt.DuckoptError, match="smaller trees"):
        tree.to_json()


def test_an_array_model_finds_its_columns_whatever_their_case():
    tree = duckopt.DecisionTreeClassifier().fit([[0, 0], [0, 1]], [0, 1])
    assert tree.predict(pa.table({"X1": [0, 1], "other": [0, 0]})).tolist() == [0, 1]


def test_scoring_a_small_table_needs_no_numba(tmp_path, penguins, penguins_path):
    duckopt.RandomForestClassifier(n_estimators=5).fit(penguins, "species").write_json(
        tmp_path / "m"
    )
    script = (
        "import sys, duckopt; duckopt.read_json(sys.argv[1]).predict(sys.argv[2]);"
        "assert not {'numba', 'sklearn'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "m", penguins_path], check=True)


def test_one_job_scores_on_the_calling_thread(monkeypatch):
    matrix = np.random.default_rng(0).normal(size=(40_000, 3))
    forest = duckopt.RandomForestRegressor(n_estimators=20, max_depth=6, n_jobs=1)
    forest.fit(matrix[:500], matrix[:500, 0])
    monkeypatch.setattr("threading.Thread.start", lambda _: pytest.fail("A thread started."))
    assert len(forest.predict(matrix)) == len(matrix)


def test_a_relation_keeps_its_order_when_duckdb_need_not(con):
    con.execute("CREATE TABLE t AS SELECT i // 1000 AS x FROM range(600000) r(i)")
    tree = duckopt.DecisionTreeRegressor().fit({"x": np.arange(0, 600, 9)}, list(range(0, 600, 9)))
    con.execute("SET threads = 4; SET preserve_insertion_order = false")
    assert (np.diff(tree.predict(con.table("t"))) >= 0).all()
