"""The plugin and the package, under the real dbt."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import duckopt

pytestmark = pytest.mark.skipif(find_spec("dbt") is None, reason="needs the dbt extra")

ROOT = Path(__file__).parents[1]


class Project:
    """A copy of the example, beside a copy of the package."""

    def __init__(self, folder):
        made = shutil.ignore_patterns("target", "dbt_packages", "*.duckdb", "package-lock.yml")
        self.package = shutil.copytree(ROOT / "sql", folder / "sql")
        self.path = shutil.copytree(ROOT / "examples/dbt", folder / "examples/dbt", ignore=made)

    def dbt(self, *arguments, succeeds=True):
        """The status and message of each node that ran, by name."""
        report = self.path / "target/run_results.json"
        report.unlink(missing_ok=True)
        done = subprocess.run(
            [sys.executable, "-c", "from dbt.cli.main import cli; cli()", *arguments],
            cwd=self.path,
            env=os.environ | {"DO_NOT_TRACK": "1"},
            capture_output=True,
            text=True,
        )
        assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
        results = json.loads(report.read_text())["results"] if report.exists() else []
        return {one["unique_id"].split(".")[2]: (one["status"], one["message"]) for one in results}

    def write(self, name, text):
        (self.path / name).write_text(text, encoding="utf-8")

    def edit(self, name, old, new):
        text = (self.path / name).read_text()
        assert old in text
        self.write(name, text.replace(old, new))

    def rows(self, query, parameters=None):
        with duckopt.connect(self.path / "churn.duckdb") as con:
            return con.execute(query, parameters).fetchall()


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def test_the_example_retrains_only_when_it_must(project):
    def train(*more, succeeds=True):
        return project.dbt("run", "-s", "churn_tree", *more, succeeds=succeeds)["churn_tree"][1]

    project.dbt("deps")
    assert project.dbt("build", "--threads", "1")["churn_tree"][1] == "TRAINED"
    [(text, auc)] = project.rows("SELECT model, metrics['auc'] FROM churn_tree")
    with duckopt.connect(project.path / "churn.duckdb") as con:
        rows = con.sql("FROM customers WHERE churned IS NOT NULL AND customer_id % 4 > 0")
        tree = duckopt.OptimalTreeClassifier(max_depth=3).fit(
            rows.project("* EXCLUDE (customer_id)"), "churned"
        )
        assert (text, auc) == (tree.to_json(), tree.score(rows, criterion="auc"))
    assert project.dbt("build", "--threads", "4")["churn_tree"][1] == "REUSED"

    assert train("--full-refresh") == "TRAINED"
    project.rows("UPDATE raw_customers SET support_calls = 9 WHERE customer_id = 1")
    assert train() == "TRAINED"
    project.edit(
        "models/churn_tree.sql", "'max_depth': 3", "'warm_start': true, 'group_by': 'plan'"
    )
    assert train() == "TRAINED"
    versions = "SELECT version, count(plan) FROM churn_tree__versions GROUP BY 1 ORDER BY 1"
    assert project.rows(versions) == [(1, 0), (2, 0), (3, 0), (4, 3)]

    project.edit("models/churn_tree.sql", "'churned'", "'chruned'")
    assert "Unknown column 'chruned'" in train(succeeds=False)
    assert len(project.rows(versions)) == 4
    scored = "SELECT count(leaf_id) FROM duckopt_predict('churn_tree', 'customers')"
    assert project.rows(scored) == [(800,)]


def test_from_git_with_odd_text_and_failing_bounds(project):
    git = [
        "git",
        "-C",
        project.package.parent,
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@localhost",
    ]
    for command in (["init", "-b", "main"], ["add", "sql"], ["commit", "-m", "Add the package"]):
        subprocess.run([*git, *command], check=True, capture_output=True)
    package = {"git": project.package.parent.as_uri(), "subdirectory": "sql", "revision": "main"}
    project.write("packages.yml", json.dumps({"packages": [package]}))
    levels = ["don't", "a\\b", "", "NULL", "{{ x }}", "<b>"]
    project.rows(
        """CREATE TABLE odd AS SELECT level AS "a""b", 1 AS "debt, %", 2 AS "order", 3 AS âge,
        if(place % 2 = 0, 'Yes', 'yes') AS "y'" FROM unnest(?) WITH ORDINALITY l(level, place)""",
        [levels],
    )
    options = {"target": "y'", "max_depth": 1, "cp": 0, "features": ['a"b', "debt, %", "âge"]}
    for name, meta in {
        "odd_tree": options | {"owner": "risk"},
        "other_tree": {"duckopt": options},
        "typo": options | {"max_dpeth": 2},
    }.items():
        config = f"materialized='duckopt_model', meta={json.dumps(meta)}"
        project.write(
            f"models/{name}.sql", f"{{{{ config({config}) }}}} from {{{{ ref('rows') }}}} -- all"
        )
    project.write("models/rows.sql", "{{ config(materialized='ephemeral') }} select * from odd")
    predict = "{{ duckopt.predict(ref('odd_tree'), ref('rows'), prefix='p_') }}"
    project.write("models/odd_scores.sql", "{{ config(materialized='view') }}" + predict)
    bounds = {
        "met": ("floor", "accuracy", 1),
        "missed": ("floor", "accuracy", 1.1),
        "misspelt": ("floor", "acuracy", 0),
        "exceeded": ("ceiling", "accuracy", 0.5),
    }
    tests = [
        {
            f"duckopt.metric_{side}": {
                "name": name,
                "arguments": {"data": "ref('rows')", "metric": metric, side: bound},
            }
        }
        for name, (side, metric, bound) in bounds.items()
    ]
    project.write(
        "models/odd.yml", json.dumps({"models": [{"name": "other_tree", "data_tests": tests}]})
    )

    project.dbt("deps")
    results = project.dbt("build", "--threads", "4", succeeds=False)
    failed = {name for name, (status, _) in results.items() if status not in ("success", "pass")}
    assert failed == {"typo", "missed", "misspelt", "exceeded"}, results
    assert {results[name][0] for name in failed - {"typo"}} == {"fail"}
    assert "'max_dpeth' in meta. Did you mean 'max_depth'?" in results["typo"][1]
    scored = project.rows("""SELECT "a""b", "p_predicted_y'" = "y'" FROM odd_scores""")
    assert scored == [(level, True) for level in levels]
