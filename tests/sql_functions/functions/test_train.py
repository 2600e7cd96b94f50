"""Every learner is reached from SQL and the command line, alone and by group."""

import pytest
from click.testing import CliRunner

import duckopt
from duckopt.catalog.storage import learner_classes
from duckopt.cli import main
from duckopt.sql_functions import ensembles
from paths import assert_same

ROWS = """SELECT i % 2 AS g, (i % 20)::DOUBLE AS x, ['p', 'q', 'r'][1 + i % 3] AS arm,
    x > 9 AS flag, if(i % 2 = 1 AND x > 14, 'c', if(x > 4, 'a', 'b')) AS label,
    x / 2 + i % 7 AS amount, 9 - x / 2 AS other,
    1 + i % 11 + x AS months, i % 5 > 0 AS died, i % 3 = 0 AS held FROM range(240) r(i)"""
TASKS = {
    "classification": ("label", {}),
    "regression": ("amount", {}),
    "survival": ("died", {"times": "months"}),
    "prescription": ("amount", {"treatments": "arm"}),
    "policy": (["amount", "other"], {"task": "policy"}),
}
SEVERAL = {"classification": ["label", "flag"], "regression": ["amount", "other"]}
QUICK = {"max_depth": 1, "cp": 0, "ls_num_tree_restarts": 2, "n_estimators": 3}
CLASSES = {name: cls for name, cls in learner_classes().items() if hasattr(cls, "family")}


@pytest.fixture(scope="module")
def con():
    with duckopt.connect() as connection:
        connection.execute(f"CREATE TABLE t AS {ROWS}")
        yield connection


def options_for(cls):
    """The target and the other options that should lead to a class."""
    target, options = TASKS[cls.task]
    if any(cls.roles.values()):
        target = SEVERAL.get(cls.task, target)
    options = options | {k: v for k, v in QUICK.items() if k in cls().get_params()}
    options |= {} if cls.maximizes is None else {"maximize": cls.maximizes}
    return target, options | {"learner": cls.family, "features": ["x"]}


def train(con, target, options):
    arguments = "".join(f", {name} := {value!r}" for name, value in options.items())
    con.execute(f"CREATE OR REPLACE TABLE m AS FROM duckopt_train('t', {target!r}{arguments})")
    return [duckopt.from_json(text) for (text,) in con.sql("SELECT model FROM m").fetchall()]


@pytest.mark.parametrize("name", CLASSES)
def test_each_learner_trains_scores_and_is_measured_by_group(con, name):
    target, options = options_for(CLASSES[name])
    fits = train(con, target, options | {"group_by": "g"})
    assert [type(one).__name__ for one in fits] == [name, name]
    for group, fitted in enumerate(fits):
        rows = con.sql(f"FROM t WHERE g = {group} ORDER BY ALL").to_arrow_table()
        scored = con.sql(f"FROM duckopt_predict('m', 't') WHERE g = {group} ORDER BY ALL")
        actual = scored.to_arrow_table().to_pydict()
        for column, values in fitted.predict_table(rows).to_pydict().items():
            assert actual[column] == pytest.approx(values), column
        metrics = con.sql(f"SELECT metric, value FROM duckopt_evaluate('m', 't') WHERE g = {group}")
        wanted = dict(zip(*fitted.evaluate(rows).to_pydict().values(), strict=True))
        assert dict(metrics.fetchall()) == pytest.approx(wanted)
    for function in ("rules", "importance"):
        assert con.sql(f"SELECT count(DISTINCT g) FROM duckopt_{function}('m')").fetchall() == [
            (2,)
        ]


def test_a_policy_estimates_its_rewards_from_treatments(con):
    options = {"max_depth": 1, "cp": 0, "ls_num_tree_restarts": 2}
    given = {"task": "policy", "maximize": True, "treatments": "arm", "features": ["x"]}
    [fitted] = train(con, "amount", given | options)
    own = duckopt.OptimalTreePolicyMaximizer(**options)
    assert (
        fitted.to_json()
        == own.fit(con.table("t"), "amount", treatments="arm", features=["x"]).to_json()
    )
    assert con.sql("SELECT value FROM duckopt_evaluate('m', 't') LIMIT 1").fetchall() == [(240,)]


@pytest.mark.parametrize("name", ["OptimalTreeSurvivalLearner", "OptimalTreePolicyMinimizer"])
def test_the_command_line_gives_the_model_of_sql(con, name, tmp_path):
    target, options = options_for(CLASSES[name])
    con.table("t").write_parquet(rows := str(tmp_path / "t.parquet"))
    flags = ["--minimize"] if "maximize" in options else []
    for option, value in (options | {"target": target, "output": tmp_path / "m.json"}).items():
        text = ",".join(value) if isinstance(value, list) else str(value)
        flags += [] if option == "maximize" else ["--" + option.replace("_", "-"), text]
    assert CliRunner().invoke(main, ["train", rows, *flags], catch_exceptions=False).exit_code == 0
    [fitted] = train(con, target, options)
    assert duckopt.read_json(tmp_path / "m.json").to_json() == fitted.to_json()


@pytest.mark.parametrize(
    "tuning",
    [
        {},
        {"validation": 0.4},
        {"validation": "held"},
        {"n_folds": 3, "validation_criterion": "auc"},
    ],
)
def test_a_grid_gives_the_winner_of_grid_search(con, tuning):
    grid, options = {"max_depth": [0, 2], "minbucket": [1, 30]}, {"ls_num_tree_restarts": 2}
    [fitted] = train(con, "label", {"grid": grid, "features": ["x", "g"]} | options | tuning)
    search = duckopt.GridSearch(duckopt.OptimalTreeClassifier(**options), **grid)
    fit = search.fit_cv if "n_folds" in tuning else search.fit
    assert fitted.to_json() == fit(con.table("t"), "label", features=["x", "g"], **tuning).to_json()
    assert fitted.max_depth_ == 2


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("amount", {"treatments": "arm"}, "needs maximize"),
        ("died", {"task": "survival"}, "needs times"),
        ("flag", {"learner": "boosting", "validation": 0.2}, "validation needs a grid"),
        ("flag", {"validation": 0.2, "n_folds": 3}, "either validation or n_folds"),
        ("flag", {"grid": {"cp": [0, 1]}, "cp": 0}, "cp cannot be in the grid"),
        ("flag", {"grid": {"depth": [1, 2]}}, "'depth'"),
        (["died", "flag"], {"times": "months"}, "only one target"),
        (["label", "amount"], {}, "'label' holds classes, and 'amount' amounts"),
        ("amount", {"costs": {"a": {"b": 1}}}, "parameter of OptimalTreeRegressor: 'costs'"),
    ],
)
def test_options_that_do_not_fit_together_are_refused(con, target, options, message):
    with pytest.raises(Exception, match=message):
        train(con, target, options)


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("label", {"learner": "forest"}),
        ("flag", {"learner": "boosting", "group_by": "g"}),
        ("amount", {"learner": "boosting", "task": "regression"}),
    ],
)
@pytest.mark.parametrize("function", ["predict", "explain"])
def test_a_large_ensemble_is_traversed_to_the_columns_of_its_sql(
    con, monkeypatch, target, options, function
):
    train(con, target, options | {"n_estimators": 4, "features": ["x", "arm", "months", "held"]})
    # Each query has a source of its own, so that no planned statement is reused.
    odd = "SELECT rowid AS place, * REPLACE (nullif(x, 3)::DECIMAL(4, 1) AS x) FROM t"
    query = "WITH {0} AS ({1}) FROM duckopt_{2}('m', '{0}') ORDER BY place"
    expected = con.sql(query.format("one", odd, function)).to_arrow_table()
    monkeypatch.setattr("duckopt.predict.batches._SQL_NODES", 0)
    calls, sums = [], ensembles._SumScorer.sums
    monkeypatch.setattr(ensembles._SumScorer, "sums", lambda *a: calls.append(a) or sums(*a))
    traversed = con.sql(query.format("other", odd, function)).to_arrow_table()
    assert sum(len(rows) for _, rows in calls) == len(expected)
    assert_same(traversed, expected.to_pydict())


@pytest.mark.parametrize(
    "options",
    [
        {"max_leaf_nodes": 2, "cp": 0, "shrinkage": 2.5},
        {"teacher": True, "shrinkage": "auto", "cp": 0.01},
        {"teacher": "auto", "groups": "months"},
        {"prove": True, "cp": 0},
    ],
)
def test_the_search_parameters_and_groups_give_pythons_model(con, options):
    options = options | {"max_depth": 2, "ls_num_tree_restarts": 2}
    [fitted] = train(con, "label", options | {"features": ["x", "g"]})
    arguments = {"features": ["x", "g"], "groups": options.pop("groups", None)}
    own = duckopt.OptimalTreeClassifier(**options).fit(con.table("t"), "label", **arguments)
    assert fitted.to_json() == own.to_json()
    [(status, bound, objective)] = con.sql(
        "SELECT status, lower_bound, objective FROM m"
    ).fetchall()
    assert bound == own.lower_bound_
    if "prove" in options:
        assert (status, bound) == ("optimal", pytest.approx(objective))
