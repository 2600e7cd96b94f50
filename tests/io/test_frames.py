"""Arrays and data frames as Arrow tables."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import duckopt
from duckopt import DuckoptError
from duckopt.io import frames


@pytest.mark.parametrize("start", ["2024-10-27 00:59:59.9999", "1969-12-31 23:59:59.9998"])
@pytest.mark.parametrize("zone", [None, "UTC", "Europe/Paris", "-03:30"])
def test_nanoseconds_in_any_zone_give_one_tree_and_one_answer(start, zone):
    times = pd.date_range(start, periods=500, freq="600ns", tz="UTC").tz_convert(zone)
    y = np.arange(500) > 200
    frame = pd.DataFrame({"at": times.where(np.arange(500) != 7)})
    table = pa.Table.from_pandas(frame)
    inputs = [frame, table, table.to_pandas(types_mapper=pd.ArrowDtype)]
    inputs += [] if zone == "-03:30" else [pl.from_arrow(table)]
    fits = [duckopt.DecisionTreeClassifier(max_depth=1).fit(data, y) for data in inputs]
    assert len({one.to_json() for one in fits}) == 1
    assert fits[0].model_.features[0].type == ("timestamptz" if zone else "timestamp")
    for data in inputs:
        assert (fits[0].predict(data) == y).all()
        assert fits[0].score(data, y) == 1
    assert fits[0].predict_table(table)["at"] == table["at"]


@pytest.mark.parametrize(
    "wrap", [np.asarray, pd.DataFrame, np.ndarray.tolist, lambda x: dict(enumerate(x.T))]
)
def test_too_many_columns_are_refused_unread(monkeypatch, wrap):
    wide = wrap(np.zeros((2, 20_000)))
    monkeypatch.setattr(frames, "to_arrow", None)
    with pytest.raises(DuckoptError, match="10,000 features, but the data has 20,000 columns"):
        duckopt.OptimalTreeClassifier().fit(wide, [0, 1])
    with pytest.raises(DuckoptError, match="too many columns: 20,000"):
        duckopt.OptimalTreePolicyMaximizer().fit([[0], [1]], wide)
