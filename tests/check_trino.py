"""Run `to_sql` and `explain_sql` on a real Trino, and compare every column with Python's.

    python tests/check_trino.py

It needs conda-forge's `trino-server` on the PATH, and starts one on loopback for a few minutes.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import ibis
import numpy as np
import pyarrow as pa
from ibis.backends.sql.datatypes import TrinoType

import duckopt
from paths import assert_same_values
from random_trees import random_learner, random_rows
from servers import LOOPBACK, free_port


class Trino:
    """A client of the REST protocol, with tables in the memory connector."""

    def __init__(self, port):
        self._url, self._opener = f"http://{LOOPBACK}:{port}", build_opener(ProxyHandler({}))

    def rows(self, sql):
        headers = {"X-Trino-User": "test", "X-Trino-Catalog": "memory", "X-Trino-Schema": "default"}
        request, rows = Request(f"{self._url}/v1/statement", sql.encode(), headers), []
        while request:
            with self._opener.open(request) as response:
                page = json.load(response)
            if "error" in page:
                raise RuntimeError(page["error"]["message"])
            rows += page.get("data", [])
            request = page.get("nextUri")
        return rows

    def load(self, name, table):
        types = [
            TrinoType.to_string(kind.copy(scale=6) if kind.is_timestamp() else kind)
            for kind in ibis.Schema.from_pyarrow(table.schema).types
        ]
        names = ", ".join('"' + one.replace('"', '""') + '"' for one in table.column_names)
        rows = (", ".join(map(cell, row.values(), types)) for row in table.to_pylist())
        values = ", ".join(f"({row})" for row in rows)
        self.rows(f"CREATE OR REPLACE VIEW given AS SELECT * FROM (VALUES {values}) v({names})")
        self.rows(f"CREATE TABLE {name} AS SELECT * FROM given")


def cell(value, kind):
    text = "NaN" if value != value else str(value).replace("'", "''")
    return f"CAST(NULL AS {kind})" if value is None else f"CAST('{text}' AS {kind})"


@contextmanager
def running_trino():
    launcher = shutil.which("trino-server")
    if launcher is None:
        raise SystemExit("trino-server is not on the PATH.")
    home, port = Path(launcher).parents[1] / "opt/trino-server", free_port()
    with tempfile.TemporaryDirectory() as folder:
        files = {
            "etc/jvm.config": "-Xmx2G\n-XX:TieredStopAtLevel=1\n-Djdk.attach.allowAttachSelf=true",
            "etc/node.properties": f"node.environment=test\nnode.bind-ip={LOOPBACK}\n"
            f"node.internal-address={LOOPBACK}",
            "etc/config.properties": f"http-server.http.port={port}\nplugin.dir={folder}/plugins\n"
            f"discovery.uri=http://{LOOPBACK}:{port}\ncatalog.config-dir={folder}/etc/catalog",
            "etc/catalog/memory.properties": "connector.name=memory",
        }
        for name, text in files.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_text(text + "\n")
        Path(folder, "plugins").mkdir()
        Path(folder, "plugins/memory").symlink_to(home / "plugin/memory")
        command = [sys.executable, home / "bin/launcher.py", "run"]
        command += [f"--etc-dir={folder}/etc", f"--data-dir={folder}/data"]
        log = Path(folder, "log")
        with log.open("w") as out, subprocess.Popen(command, stdout=out, stderr=out) as server:
            try:
                trino, is_ready = Trino(port), False
                while not is_ready:
                    assert server.poll() is None, log.read_text()[-4000:]
                    time.sleep(1)
                    with suppress(OSError, RuntimeError):
                        is_ready = trino.rows("SELECT count(*) FROM system.runtime.nodes")
                yield trino
            finally:
                server.kill()


def cases():
    """Each has a name, a fitted learner, rows, and the options of `explain` or None."""
    draw = np.random.default_rng(0)
    numbers = pa.table({f"x{index}": draw.normal(size=1500) for index in range(12)})
    signal = numbers["x0"].to_numpy() + draw.normal(size=len(numbers))
    classes = (signal.argsort().argsort() * 130 // len(signal)).astype(np.uint8)
    instants = pa.table({"at": [datetime(2024, 1, 31, 10, 0, 0, n, UTC) for n in (5, 6)]})
    huge = pa.table({"n": pa.array([2**63, 2**64 - 1], pa.uint64())})
    tree, some = duckopt.DecisionTreeClassifier, numbers[:30]
    yield "every kind of split", random_learner(8), random_rows(60), {"n_reasons": 2}
    yield "linear leaves", random_learner(6, 1, is_linear=True), random_rows(60), {}
    yield "microseconds", tree().fit(instants, [0, 1]), instants, None
    decimals = huge.cast(pa.schema({"n": pa.decimal128(20, 0)}))
    yield "unsigned 64 bits", tree().fit(huge, [0, 1]), decimals, None
    yield "a tree of 1,500 leaves", duckopt.DecisionTreeRegressor().fit(numbers, signal), some, None
    forest = duckopt.RandomForestClassifier(max_depth=5).fit(numbers, signal > 0)
    yield "100 trees", forest, some, None
    boosted = duckopt.GradientBoostingRegressor(n_estimators=300, max_depth=1)
    yield "300 stumps", boosted.fit(numbers, signal), some, None
    boosted = duckopt.GradientBoostingClassifier(n_estimators=1, max_depth=1)
    yield "130 unsigned classes", boosted.fit(numbers, classes), some, None


def main():
    with running_trino() as trino:
        for number, (name, learner, rows, options) in enumerate(cases()):
            rows, table = rows.add_column(0, "place", [range(len(rows))]), f"t{number}"
            trino.load(table, rows)
            if options is None:
                sql, expected = learner.to_sql(table, "trino"), learner.predict_table(rows)
            else:
                sql = learner.explain_sql(table, "trino", **options)
                expected = learner.explain(rows, **options)
            actual = list(zip(*sorted(trino.rows(sql)), strict=True))
            assert len(actual) == expected.num_columns
            for index in range(rows.num_columns, len(actual)):
                assert_same_values(list(actual[index]), expected[index].to_pylist())
            print(f"{name}: {len(sql):,} characters, equal to Python", flush=True)


if __name__ == "__main__":
    main()
