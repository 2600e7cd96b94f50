"""The SQL functions, on a real connection."""

import gc
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import get_ident

import duckdb
import pytest

import duckopt
from duckopt.catalog.recipe import Recipe, all_parameters
from duckopt.sql_functions import row_transfer as handover
from duckopt.sql_functions import thread_affinity as claims

QUICK = "max_depth := 2, cp := 0.01, ls_num_tree_restarts := 4"
ROWS = """SELECT i % 10 AS x, ['a', 'b', 'c'][1 + i % 3] AS c, (i % 10 > 3 OR i % 3 = 0) AS y
    FROM range(90) r(i)"""


def quick_tree():
    return duckopt.OptimalTreeClassifier(max_depth=2, cp=0.01, ls_num_tree_restarts=4)


def value(con, query, parameters=None):
    [(found,)] = con.execute(query, parameters).fetchall()
    return found


def trained(con, source, target="y", options=QUICK):
    return value(con, f"SELECT model FROM duckopt_train('{source}', '{target}', {options})")


@pytest.fixture(scope="module")
def expected():
    with duckdb.connect() as other:
        return quick_tree().fit(other.sql(ROWS), "y")


@pytest.fixture
def con(expected):
    with duckopt.connect() as connection:
        connection.execute(f"CREATE TABLE t AS {ROWS}")
        connection.execute("CREATE TABLE m AS SELECT ?::JSON AS model", [expected.to_json()])
        yield connection


@pytest.fixture
def fits(monkeypatch):
    """The number of rows in each fit."""
    sizes, fit = [], Recipe.fit

    def counted(*arguments, **named):
        fitted = fit(*arguments, **named)
        sizes.append(fitted.model_.summary.n_rows)
        return fitted

    monkeypatch.setattr(Recipe, "fit", counted)
    return sizes


@pytest.mark.parametrize(
    ("setup", "source"),
    [
        ("", "t"),
        ("CREATE VIEW v AS FROM t", "v"),
        ("CREATE TEMP TABLE s AS FROM t", "s"),
        ("CREATE TEMP TABLE t AS FROM t; DELETE FROM memory.t WHERE x = 1", "t"),
        ("ATTACH ':memory:' AS o; CREATE TABLE o.\"a b\" AS FROM t; DROP TABLE t", 'o."a b"'),
        ("CREATE SCHEMA s; CREATE TABLE s.t AS FROM t; DELETE FROM t WHERE x = 1; USE s", "t"),
        ("COPY t TO 't.parquet'", "t.parquet"),
        ("ALTER TABLE t ALTER c TYPE ENUM('c', 'b', 'a'); CREATE TEMP TABLE s AS FROM t", "s"),
    ],
)
def test_every_source_gives_pythons_model(con, expected, setup, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    con.execute(setup or "SELECT 1").fetchall()
    assert trained(con, source) == expected.to_json()


def test_a_cte_and_a_registered_frame_are_sources(con, expected):
    con.register("frame", con.table("t").df())
    con.execute("DELETE FROM t WHERE x = 1")
    assert trained(con, "frame") == expected.to_json()
    query = f"WITH t AS ({ROWS}) SELECT model FROM duckopt_train('t', 'y', {QUICK})"
    assert value(con, query) == expected.to_json()


def test_a_committed_table_is_not_copied(con, monkeypatch):
    monkeypatch.setattr(handover, "Spool", None)
    con.execute("CREATE SCHEMA s; CREATE TABLE s.u AS FROM t; USE s")
    assert value(con, f"SELECT n_rows FROM duckopt_train('u', 'y', {QUICK})") == 90


def test_training_sees_uncommitted_rows(con):
    con.execute("BEGIN; INSERT INTO t SELECT * FROM t LIMIT 10")
    duckopt.register(con)
    assert value(con, f"SELECT n_rows FROM duckopt_train('t', 'y', {QUICK})") == 100
    con.execute("ROLLBACK; BEGIN; UPDATE t SET y = x > 7")
    [split] = [one for _, one in duckopt.from_json(trained(con, "t")).model_.trees[0].splits()]
    assert split.value == 7
    assert value(con, "SELECT value FROM duckopt_evaluate('m', 't') WHERE metric = 'recall'") == 1


@pytest.mark.parametrize("source", ["t", "v"])
def test_it_trains_once_per_statement_and_not_to_explain(con, fits, source):
    con.execute("CREATE TEMP VIEW v AS FROM t")
    call = f"FROM duckopt_train('{source}', 'y', {QUICK})"
    for query in (f"EXPLAIN {call}", f"DESCRIBE {call}", f"PREPARE p AS {call}"):
        con.execute(query).fetchall()
    assert fits == []
    con.sql(f"SELECT model, model, n_rows {call}, range(3) WHERE depth > 0").fetchall()
    con.execute("EXECUTE p").fetchall()
    con.execute("DELETE FROM t WHERE x = 1; EXECUTE p").fetchall()
    assert fits == [90, 90, 81]
    assert not handover._spools


def test_a_fit_runs_on_the_calling_thread_where_ctrl_c_is_heard(con, monkeypatch):
    threads, fit = [], Recipe.fit
    monkeypatch.setattr(claims, "_PATIENCE_SECONDS", 10)
    monkeypatch.setattr(Recipe, "fit", lambda *a: threads.append(get_ident()) or fit(*a))
    con.execute("SET threads = 4; CREATE VIEW v AS FROM t")
    for source in "tvtv":
        trained(con, source)
    assert threads == [get_ident()] * 4


def test_many_batches_arrive_whole(con):
    con.execute("CREATE TEMP TABLE big AS SELECT t.* FROM t, range(3000)")
    assert value(con, f"SELECT n_rows FROM duckopt_train('big', 'y', {QUICK})") == 270_000


def test_arguments_take_sql_values_or_json(con):
    assert set(all_parameters()) < set(
        value(
            con, "SELECT parameters FROM duckdb_functions() WHERE function_name = 'duckopt_train'"
        )
    )
    costs = {"true": {"false": 5}}
    for given in ("{'true': {'false': 5}}", "MAP {true: MAP {false: 5}}", f"'{json.dumps(costs)}'"):
        options = f"{QUICK}, costs := {given}, features := ['X'], minbucket := 0.1"
        model = duckopt.from_json(trained(con, "t", options=options))
        assert (model.costs, model.minbucket, list(model.feature_names_in_)) == (costs, 0.1, ["x"])


def test_the_results_equal_pythons(con, expected):
    rows = con.table("t").to_arrow_table()
    con.execute("SET VARIABLE m = (SELECT model FROM m)")
    for model in ("'m'", "getvariable('m')"):
        for call, table in {
            f"duckopt_predict({model}, 't')": expected.predict_table(rows),
            f"duckopt_evaluate({model}, 't')": expected.evaluate(rows),
            f"duckopt_rules({model})": expected.rules(),
        }.items():
            assert con.sql(f"FROM {call}").to_arrow_table().to_pydict() == table.to_pydict()
    shares = dict(zip(expected.feature_names_in_, expected.feature_importances_, strict=True))
    assert dict(con.sql("FROM duckopt_importance('m')").fetchall()) == shares


def test_prediction_is_compiled_and_follows_the_model(con):
    assert (
        "duckopt_plan" not in con.execute("EXPLAIN FROM duckopt_predict('m', 't')").fetchall()[0][1]
    )
    con.execute("CREATE TEMP VIEW scored AS FROM duckopt_predict('m', 't', prefix := 'p_')")
    assert value(con, "SELECT count(DISTINCT p_leaf_id) FROM scored") == 3
    con.execute(
        "CREATE OR REPLACE TABLE m AS FROM duckopt_train('t', 'y', max_depth := 0, cp := 0)"
    )
    assert value(con, "SELECT count(DISTINCT p_leaf_id) FROM scored") == 1


def test_prediction_reads_only_the_models_features(con):
    con.execute("ALTER TABLE t ADD unread INTEGER")
    [(_, plan)] = con.execute("EXPLAIN SELECT leaf_id FROM duckopt_predict('m', 't')").fetchall()
    assert "unread" not in plan


def test_files_are_sources_and_models(con, expected, tmp_path):
    expected.write_json(tmp_path / "m.json")
    (tmp_path / "new.csv").write_text("id;X;c;y\n007;0,5;b;false\n008;NA;a;true\n009;7;b;true\n")
    call = f"'{tmp_path}/m.json', '{tmp_path}/new.csv'"
    with pytest.raises(duckdb.Error, match=r"'X'.*(decimal_separator|nullstr)"):
        con.sql(f"FROM duckopt_predict({call})")
    call += ", csv := {decimal_separator: ',', nullstr: 'NA'}"
    scored = con.sql(f"SELECT id, predicted_y FROM duckopt_predict({call})").fetchall()
    assert scored == [("007", False), ("008", True), ("009", True)]
    assert dict(con.sql(f"FROM duckopt_evaluate({call})").fetchall())["accuracy"] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("'rows.csv', 'y'", "disabled"),
        ("'t', 'y', warm_start := 'm.json'", "disabled"),
        ("'t', 'y', checkpoint_dir := 'saved'", "enable_external_access"),
        ("'t', 'y', grid := {checkpoint_dir: ['saved']}", "cannot be in the grid"),
    ],
)
def test_files_stay_closed_if_the_connection_forbids_them(
    con, expected, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    expected.write_json("m.json")
    con.execute("COPY t TO 'rows.csv'; SET enable_external_access = false")
    with pytest.raises(duckdb.Error, match=message):
        con.execute(f"FROM duckopt_train({arguments})").fetchall()
    assert not (tmp_path / "saved").exists()


def test_each_group_has_its_own_checkpoints_and_earlier_model(con, tmp_path):
    con.execute("CREATE TABLE g AS SELECT c, x, x > if(c = 'a', 2, 6) AS y FROM t")
    options = f"group_by := 'c', ls_num_tree_restarts := 4, checkpoint_dir := '{tmp_path}'"
    con.execute(
        f"CREATE TABLE gm AS FROM duckopt_train('g', 'y', max_depth := 2, cp := 0.01, {options})"
    )
    assert len(list(tmp_path.iterdir())) == 3
    con.execute("UPDATE gm SET model = replace(model, '0.01', '0.02') WHERE c = 'b'")
    query = "SELECT cp FROM duckopt_train('g', 'y', group_by := 'c', warm_start := 'gm')"
    assert con.sql(query).fetchall() == [(0.01,), (0.02,), (0.01,)]
    with pytest.raises(duckdb.Error, match="grouped by c"):
        con.sql("FROM duckopt_train('g', 'y', warm_start := 'gm')")
    assert value(con, "SELECT cp FROM duckopt_train('t', 'y', warm_start := 'm')") == 0.01


def test_a_source_may_differ_in_case_and_width(con):
    con.execute("CREATE VIEW v AS SELECT c::ENUM('a', 'b', 'c') AS C, x::FLOAT AS X, y FROM t")
    assert value(con, "SELECT count(*) FROM duckopt_predict('m', 'v') WHERE y = predicted_y") == 90


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("duckopt_train('nope', 'y')", "nope"),
        ("duckopt_train('nope.csv', 'y')", "nope.csv"),
        ("duckopt_train('t; DROP TABLE t', 'y')", "t; DROP TABLE t"),
        ("duckopt_train(NULL, 'y')", "source of duckopt_train must be text"),
        ("duckopt_train('t', NULL)", "target must be"),
        ("duckopt_train('t', 'why')", "Unknown column 'why'"),
        ("duckopt_train('t', 'x')", "Set task"),
        ("duckopt_train('t', 'y', task := 'guess')", "task must be one of"),
        ("duckopt_train('t', 'y', max_depth := 'deep')", "max_depth must be .* 'deep'"),
        ("duckopt_train('t', 'y', costs := '{oops')", "costs is not valid JSON"),
        ("duckopt_train('t', 'y', maximize := true)", "maximize does not apply"),
        ("duckopt_train('t', 'y', task := 'classification', times := 'x')", "times does not"),
        ("duckopt_train('t', 'y', group_by := 'region')", "region"),
        ("duckopt_train('t', 'y', group_by := 'c', minbucket := 31)", "In the group c = .*minbuc"),
        ("duckopt_train('empty', 'y')", "no rows"),
        ("duckopt_predict('nope', 't')", "No committed table of models is named nope"),
        ("duckopt_predict('t', 't')", "t has no column 'model'"),
        ("duckopt_predict('twice', 't')", "twice has 2 models"),
        ("duckopt_predict('{}', 't')", "not a valid duckopt model"),
        ("duckopt_predict('m', 'nope')", "nope"),
        ("duckopt_predict('m', 'm')", '"(x|c)"'),
        ("duckopt_predict('m', 'scored')", "already has a column 'Leaf_ID'.*prefix"),
        ("duckopt_predict('m', 'retyped')", "'c' has type BOOLEAN"),
        ("duckopt_predict('m', 't', prefix := 1)", "prefix must be text"),
        ("duckopt_evaluate('m', 't', sample_weight := 'w')", "Unknown column 'w'"),
    ],
)
def test_a_mistake_is_named_and_the_connection_stays_usable(con, query, message):
    con.execute("""CREATE TEMP VIEW empty AS FROM t LIMIT 0; CREATE TABLE twice AS FROM m, range(2);
        CREATE VIEW scored AS SELECT *, 1 AS Leaf_ID FROM t;
        CREATE VIEW retyped AS SELECT x, y AS c FROM t""")
    with pytest.raises(duckdb.Error, match=message) as raised:
        con.execute(f"FROM {query}").fetchall()
    assert "Python exception" not in str(raised.value)
    assert value(con, "SELECT count(*) FROM duckopt_predict('m', 't')") == 90


@pytest.mark.parametrize("call", ["predict('m', 't')", "evaluate('m', 't')", "rules('m')"])
def test_a_stale_model_is_never_used(con, call):
    con.execute("BEGIN; UPDATE m SET model = replace(model, '0.01', '0.02')")
    with pytest.raises(duckdb.Error, match="getvariable"):
        con.execute(f"SELECT count(*) FROM duckopt_{call}").fetchall()


def test_a_tampered_model_is_refused_or_stays_text(con, expected):
    attack = "x'); DROP TABLE t; --\" {{ x }}"
    for path in (["heads", 0, "label_type"], ["trees", 0, "nodes", 0, "split", "feature"]):
        part = model = json.loads(expected.to_json())
        for step in path[:-1]:
            part = part[step]
        part[path[-1]] = attack
        con.execute("UPDATE m SET model = ?", [json.dumps(model)])
        with pytest.raises(duckdb.Error, match="not a valid duckopt model"):
            con.sql("FROM duckopt_predict('m', 't')")
    model = json.loads(expected.to_json().replace('"a"', json.dumps(attack)))
    model["heads"][0]["target"] = attack
    con.execute("UPDATE m SET model = ?", [json.dumps(model)])
    scored = con.sql("FROM duckopt_predict('m', 't')").to_arrow_table()
    assert (scored.column_names[3], len(scored)) == (f"predicted_{attack}", 90)


def test_odd_names_and_levels_stay_literal(con):
    levels = ["don't", "a\\b", "", "NULL", "{{ x }}", "<b>"]
    con.execute(
        """CREATE TEMP TABLE "o'dd" AS SELECT level AS "a""b", 1 AS "debt, %", 2 AS "order",
        3 AS âge, if(place % 2 = 0, 'Yes', 'yes') AS "y'"
        FROM unnest(?) WITH ORDINALITY l(level, place)""",
        [levels],
    )
    con.execute(f"CREATE TABLE odd AS FROM duckopt_train('o''dd', 'y''', {QUICK})")
    scored = con.sql("FROM duckopt_predict('odd', 'o''dd')").to_arrow_table().to_pydict()
    assert (scored['a"b'], scored["predicted_y'"]) == (levels, scored["y'"])
    assert list(scored)[-3:] == ["proba_Yes", "proba_yes_2", "leaf_id"]
    for rule, n_rows in con.sql("SELECT rule, n_rows FROM duckopt_rules('odd')").fetchall():
        assert value(con, f"""SELECT count(*) FROM "o'dd" WHERE {rule}""") == n_rows == 3


@pytest.mark.parametrize("kind", ["TABLE", "TEMP TABLE"])
def test_groups_equal_separate_fits(con, kind):
    con.execute(f"""CREATE {kind} g AS SELECT region COLLATE NOCASE AS region, day::DATE AS day, x,
        CASE WHEN cut IS NULL THEN 'low' WHEN x > cut THEN 'high' ELSE 'low' END AS y
        FROM t, (VALUES ('n', '2024-01-01', 2), ('N', '2024-01-01', 4), ('n', '2024-02-01', NULL),
            (NULL, '2024-01-01', 6)) v(region, day, cut)""")
    con.execute(
        f"CREATE TABLE gm AS FROM duckopt_train('g', 'y', {QUICK}, group_by := ['region', 'day'])"
    )
    models = con.sql("SELECT region, day, model FROM gm").fetchall()
    assert [region for region, *_ in models] == ["N", "n", "n", None]
    for region, day, text in models:
        query = (
            'SELECT x, y FROM g WHERE region COLLATE "binary" IS NOT DISTINCT FROM ? AND day = ?'
        )
        rows = con.sql(query, params=[region, day]).to_arrow_table()
        own, separate = duckopt.from_json(text), quick_tree().fit(rows, "y")
        assert list(own.classes_) == ["high", "low"]
        assert text == separate.to_json() or own.get_n_leaves() == separate.get_n_leaves() == 1

    con.execute("INSERT INTO g VALUES ('unseen', '2024-01-01', 1, 'low')")
    scored = "FROM duckopt_predict('gm', 'g')"
    assert con.sql(scored).columns[3:] == ["y", "predicted_y", "proba_high", "proba_low", "leaf_id"]
    assert value(con, f"SELECT count(*) {scored} WHERE predicted_y = y") == 360
    unseen = con.sql(f"{scored} WHERE region = 'unseen'").fetchall()
    assert [row[4:] for row in unseen] == [(None,) * 4]
    accuracy = (
        "SELECT region, day, value FROM duckopt_evaluate('gm', 'g') WHERE metric = 'accuracy'"
    )
    assert con.sql(accuracy).fetchall() == [(region, day, 1) for region, day, _ in models]
    assert value(con, "SELECT count(*) FROM duckopt_rules('gm') WHERE region IS NULL") == 2
    assert value(con, "SELECT sum(importance) FROM duckopt_importance('gm')") == 3


def test_a_deployed_model_scores_without_duckopt(expected, tmp_path):
    path = str(tmp_path / "shop.duckdb")
    with duckdb.connect(path) as plain:
        plain.execute(f"CREATE TABLE t AS {ROWS}")
        expected.deploy(plain, "my tree")
        wanted = expected.predict_table(plain.table("t")).to_pydict()
    script = """if True:
        import duckdb, json, sys
        sys.modules["duckopt"] = None
        con = duckdb.connect(sys.argv[1], read_only=True)
        print(json.dumps(con.sql('''FROM "my tree"('t')''').fetchall()))"""
    printed = subprocess.check_output([sys.executable, "-c", script, path])
    assert json.loads(printed) == [list(row) for row in zip(*wanted.values(), strict=True)]


def test_a_read_only_database_trains_and_keeps_nothing(expected, tmp_path):
    path = tmp_path / "shop.duckdb"
    with duckopt.connect(path) as writer:
        writer.execute(f"CREATE TABLE t AS {ROWS}")
    with duckopt.connect(path, read_only=True) as reader:
        assert trained(reader, "t") == expected.to_json()
    with duckdb.connect(path) as plain:
        assert value(plain, "SELECT count(*) FROM duckdb_functions() WHERE NOT internal") == 0


def test_cursors_come_and_go_and_work_at_once(expected):
    with duckdb.connect() as plain:
        plain.execute(f"CREATE TABLE t AS {ROWS}; CREATE VIEW v AS FROM t")
        duckopt.register(plain.cursor()).close()
        gc.collect()

        def train(source):
            with duckopt.register(plain.cursor()) as cursor:
                return trained(cursor, source)

        with ThreadPoolExecutor(4) as pool:
            assert set(pool.map(train, "tvtv")) == {expected.to_json()}
