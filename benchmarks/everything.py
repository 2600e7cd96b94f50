"""Every learner, operation and interface on small and large tables, to find the worst gap."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import ibis
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import duckopt
from duckopt.catalog.storage import learner_classes
from harness import header, main, row, timed

SIZES = (1_000, 1_000_000)
NUMBERS = [f"x{index}" for index in range(9)]
FEATURES = [*NUMBERS, "region"]
USES = ("predict", "evaluate", "explain")
ROOT = Path(__file__).resolve().parent.parent
EXAMPLE = ROOT / "examples" / "penguins.csv"


def make_table(size, n_levels=6, n_classes=2):
    """Skewed numbers with gaps and a text column, and targets for every task."""
    random = np.random.default_rng(size)
    x, region = random.lognormal(size=(9, size)), random.integers(0, n_levels, size)
    signal = np.log(x[0]) * np.sign(x[1] - 1) + (region % 3 == 0) + np.sin(x[2])
    amount, arm = signal + random.normal(size=size), random.integers(0, 2, size)
    x[3, random.random(size) < 0.1] = np.nan
    edges = np.quantile(amount, np.arange(1, n_classes) / n_classes)
    return pa.table(
        dict(zip(NUMBERS, x, strict=True))
        | {"region": pa.array(region).cast(pa.string()), "label": np.searchsorted(edges, amount)}
        | {"amount": amount, "gain": arm * signal + random.normal(size=size), "arm": arm}
        | {"died": random.random(size) < 0.7, "days": random.exponential(np.exp(-signal / 2))}
    )


def targets_of(cls):
    several = any(cls.roles.values())
    return {
        "classification": [["label", "arm"] if several else "label"],
        "regression": [["amount", "gain"] if several else "amount"],
        "survival": ["died", "days"],
        "prescription": ["arm", "gain"],
        "policy": [["amount", "gain"]],
    }[cls.task]


def fixed(cls, depth=4):
    """A learner that tunes nothing. An ensemble has 20 trees."""
    names = cls().get_params()
    wanted = {"max_depth": depth, "cp": 0.001, "n_estimators": 20}
    return cls(**{name: value for name, value in wanted.items() if name in names})


def seconds(function, *arguments, **named):
    return timed(function, *arguments, **named)[1]


def run(*arguments):
    command = [sys.executable, "-m", "duckopt", *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, text=True)


def learners(options):
    """Seconds for each learner at depth 4, from Arrow, with 10 features."""
    header("learner", "rows", "fit", "predict", "evaluate", "explain", "to_sql", "load")
    tables = [make_table(size) for size in (300, *SIZES)]
    for name, cls in learner_classes().items():
        for table in tables if cls.maximizes is not False else ():
            model, rows = fixed(cls), table.select(FEATURES)
            times = [
                seconds(model.fit, table, *targets_of(cls), features=FEATURES),
                seconds(model.predict, rows),
                seconds(model.evaluate, table),
                seconds(model.explain, rows),
                seconds(model.to_sql, "rows"),
                seconds(duckopt.from_json, model.to_json()),
            ]
            # The first table only loads the kernels.
            if len(table) in SIZES:
                row(name, len(table), *times)


def python_interfaces(model, table, con):
    frame, lazy = table.to_pandas(), ibis.duckdb.from_connection(con).table("t")
    targets = targets_of(type(model))
    inputs = {
        "NumPy": (frame[NUMBERS].to_numpy(), *(frame[one].to_numpy() for one in targets)),
        "pandas": (frame, *targets),
        "Arrow": (table, *targets),
        "Ibis": (lazy, *targets),
    }

    def result(method, data):
        found = method(data)
        # Several targets give a list of lazy columns.
        found = lazy.select(found) if isinstance(found, list) else found
        return con.sql(ibis.to_sql(found)).to_arrow_table() if data is lazy else found

    for name, (data, *ys) in inputs.items():
        yield (
            name,
            seconds(model.fit, data, *ys),
            seconds(result, model.predict, data),
            seconds(model.evaluate, data, *ys),
            seconds(result, model.explain, data),
        )


def arguments_of(model):
    """A learner's target, and its other options, as SQL, dbt and the command line take them."""
    cls = type(model)
    defaults, roles = cls().get_params(), dict(zip(cls.roles, targets_of(cls), strict=True))
    arguments = {name: v for name, v in model.get_params().items() if v != defaults[name]}
    arguments |= {name: roles.pop(name) for name in ("times", "treatments") if name in roles}
    arguments |= {"learner": cls.family, "task": cls.task}
    return *roles.values(), arguments | ({"maximize": True} if cls.maximizes else {})


def sql_interface(target, arguments, con):
    named = "".join(f", {name} := {value!r}" for name, value in arguments.items())
    statements = [f"m AS FROM duckopt_train('t', {target!r}{named})"]
    statements += [f"{name}ed AS FROM duckopt_{name}('m', 't')" for name in USES]
    return "SQL", *(seconds(con.execute, f"CREATE OR REPLACE TABLE {one}") for one in statements)


def command_line(target, arguments, path):
    options = arguments | {"target": ",".join(np.ravel(target))}
    flags = [f"--{k.replace('_', '-')}={v}".removesuffix("=True") for k, v in options.items()]
    saved, output = path.with_name("m.json"), path.with_name("scored.parquet")
    commands = [("train", path, *flags, "-o", saved)]
    commands += [(name, saved, path, "-o", output) for name in USES]
    commands.append(("export", saved))
    return "command line", *(seconds(run, *command) for command in commands)


def dbt_interface(target, arguments, path):
    """Each model's own time, as dbt reports it. Starting dbt comes on top."""
    with tempfile.TemporaryDirectory() as folder:
        project = Path(folder)
        shutil.copytree(ROOT / "sql", project / "dbt_packages" / "duckopt")
        output = {"type": "duckdb", "path": "shop.duckdb", "plugins": [{"module": "duckopt.dbt"}]}
        meta = {"target": target, **arguments}
        files = {
            "dbt_project.yml": json.dumps({"name": "timed", "profile": "p"}),
            "packages.yml": json.dumps({"packages": [{"local": str(ROOT / "sql")}]}),
            "profiles.yml": json.dumps({"p": {"target": "t", "outputs": {"t": output}}}),
            "models/t.sql": f"{{{{ config(materialized='table') }}}} from '{path.resolve()}'",
            "models/m.sql": f"{{{{ config(materialized='duckopt_model', meta={meta}) }}}} "
            "select * from {{ ref('t') }}",
        }
        for name in USES:
            query = "{{ duckopt." + name + "(ref('m'), ref('t')) }}"
            files[f"models/{name}ed.sql"] = "{{ config(materialized='table') }} " + query
        (project / "models").mkdir()
        for name, text in files.items():
            (project / name).write_text(text)
        command = [Path(sys.executable).with_name("dbt"), "run", "--no-send-anonymous-usage-stats"]
        done = subprocess.run(command, cwd=project, capture_output=True, text=True)
        assert not done.returncode, done.stdout
        results = json.loads((project / "target" / "run_results.json").read_text())["results"]
    times = {one["unique_id"].rpartition(".")[2]: one["execution_time"] for one in results}
    return "dbt", times["m"], *(times[f"{name}ed"] for name in USES)


def through_interfaces(options, models):
    header("learner", "rows", "interface", "fit", *USES, "export")
    con, path = duckopt.connect(), options.scratch / "rows.parquet"
    for model in models:
        targets, given = targets_of(type(model)), arguments_of(model)
        columns = [*NUMBERS, *np.ravel(targets).tolist()]
        model.fit(make_table(300).select(columns), *targets)
        for size in SIZES:
            table = make_table(size).select(columns)
            pq.write_table(table, path)
            con.execute(f"CREATE OR REPLACE TABLE t AS FROM '{path}'")
            for times in (
                *python_interfaces(model, table, con),
                sql_interface(*given, con),
                dbt_interface(*given, path),
                command_line(*given, path),
            ):
                row(type(model).__name__, size, *times)


def interfaces(options):
    """Seconds for a tree and a large forest through each interface, with 9 numeric features."""
    tree, forest = duckopt.OptimalTreeClassifier, duckopt.RandomForestClassifier
    through_interfaces(options, [fixed(tree), forest(max_depth=6)])


def pairs(options):
    """The same for every learner, at depth 4."""
    classes = [cls for cls in learner_classes().values() if cls.maximizes is not False]
    through_interfaces(options, map(fixed, classes))


def shapes(options):
    """Seconds to fit the classifier, and its growth from 100,000 rows to 1 million."""
    warnings.simplefilter("ignore", UserWarning)
    header("shape", "1,000 rows", "100,000", "1 million", "growth")
    tree = duckopt.OptimalTreeClassifier
    fixed(tree).fit(make_table(300), "label")
    for name, model, shape in [
        ("depth 4", fixed(tree), {}),
        ("depth 10, cp 0", tree(max_depth=10, cp=0), {}),
        ("50 classes", fixed(tree), {"n_classes": 50}),
        ("500 levels", fixed(tree), {"n_levels": 500}),
        ("all defaults", tree(), {}),
    ]:
        tables = (make_table(size, **shape) for size in (1_000, 100_000, 1_000_000))
        times = [seconds(model.fit, table, "label", features=FEATURES) for table in tables]
        row(name, *times, times[2] / times[1])


def latency(options):
    """Seconds that a user waits on small jobs."""
    from sklearn.tree import DecisionTreeClassifier

    header("job", "seconds")
    frame = make_table(1_000).to_pandas()
    x, y = frame[NUMBERS].to_numpy(), frame.label.to_numpy()
    row(
        "20 fits of CART, 1,000 rows, depth 3",
        20 * seconds(DecisionTreeClassifier(max_depth=3).fit, x, y, repeat=20),
    )
    row("one of ours, cp set", seconds(fixed(duckopt.OptimalTreeClassifier, 3).fit, x, y, repeat=5))
    random = np.random.default_rng(0)
    limited = duckopt.OptimalTreeClassifier(max_depth=6, time_limit=2)
    row(
        "time_limit=2, 5,000 rows of noise",
        seconds(limited.fit, random.random((5000, 30)), random.integers(0, 2, 5000)),
    )
    row("duckopt --help", seconds(run, "--help", repeat=3))
    train = ("train", EXAMPLE, "--target=species", "-o", options.scratch / "m.json")
    row("duckopt train, tuned", seconds(run, *train, repeat=2))
    row("duckopt predict", seconds(run, "predict", train[-1], EXAMPLE, repeat=2))
    with tempfile.TemporaryDirectory() as os.environ["NUMBA_CACHE_DIR"]:
        row("duckopt train, first run", seconds(run, *train))
    del os.environ["NUMBA_CACHE_DIR"]


if __name__ == "__main__":
    main([learners, interfaces, pairs, shapes, latency])
