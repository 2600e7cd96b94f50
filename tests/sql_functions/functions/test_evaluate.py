"""`duckopt_evaluate`."""

import pytest

from sql_calls import value


@pytest.mark.parametrize("group_by", ["NULL", "'part'"])
def test_the_weight_column_of_the_fit_is_used_where_the_data_has_it(con, group_by):
    con.execute(f"""CREATE TABLE w AS
            SELECT 1 AS part, x, x > 6 AS y, if(x > 6, 7, 1) AS expo FROM t;
        CREATE TABLE plain AS SELECT part, x, y FROM w;
        CREATE TABLE leaf AS FROM duckopt_train('w', 'y', sample_weight := 'expo', max_depth := 0,
            cp := 0, metrics := true, group_by := {group_by})""")
    query = "SELECT value FROM duckopt_evaluate('leaf', {}) WHERE metric = 'accuracy'"
    assert value(con, query.format("'w'")) == pytest.approx(21 / 28)
    assert value(con, "SELECT metrics['accuracy'] FROM leaf") == pytest.approx(21 / 28)
    for arguments in ("'plain'", "'w', sample_weight := false", "'w', sample_weight := 'part'"):
        assert value(con, query.format(arguments)) == pytest.approx(3 / 10)
