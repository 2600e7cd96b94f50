from pathlib import Path

import duckdb
import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The longest tests go first, so that no worker is left with them at the end."""
    items.sort(key=lambda item: item.path.name != "test_dbt.py")


@pytest.fixture
def con():
    with duckdb.connect() as connection:
        yield connection


@pytest.fixture(scope="session")
def penguins_path():
    return Path(__file__).parent.parent / "examples" / "penguins.csv"


@pytest.fixture(scope="session")
def penguins(penguins_path):
    with duckdb.connect() as connection:
        return connection.read_csv(str(penguins_path)).to_arrow_table()
