"""A fit on a real Postgres server."""

from duckopt import OptimalTreeClassifier
from engine_tables import QUICK

pytest_plugins = ["engine_tables"]


def test_postgres_needs_only_read_rights_and_keeps_its_settings(postgres_engine):
    postgres_engine.backend.con.execute("""
        CREATE TYPE size AS ENUM ('small', 'large');
        CREATE TABLE guarded AS SELECT (ARRAY['small', 'large'])[1 + i % 2]::size AS size,
            (i % 3)::TEXT::CHAR(4) AS padded, i / 7.0 AS ratio, md5((i % 5)::TEXT)::UUID AS shop,
            i % 2 = 0 AND i % 3 = 0 AS y FROM generate_series(1, 3000) i;
        CREATE ROLE reader LOGIN; GRANT SELECT ON guarded TO reader;
        REVOKE TEMPORARY ON DATABASE postgres FROM PUBLIC;
        ALTER ROLE reader SET default_transaction_read_only = on""")
    reader = postgres_engine.connect("reader")
    settings, table = reader.con.execute("SHOW ALL").fetchall(), reader.table("guarded")
    tree = OptimalTreeClassifier(max_depth=2, max_cells=500, **QUICK).fit(table, "y")
    assert tree.objective_ == 0
    assert (tree.predict(table) == table.y).all().execute()
    assert all(
        r["y"] == r["predicted_y"] for r in postgres_engine.rows(tree.to_sql("guarded", "postgres"))
    )
    assert reader.con.execute("SHOW ALL").fetchall() == settings
    assert reader.con.info.transaction_status.name == "IDLE"
