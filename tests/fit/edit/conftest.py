import numpy as np
import pyarrow as pa
import pytest


@pytest.fixture(scope="session")
def loans():
    random, size = np.random.default_rng(0), 1500
    score, income = random.integers(500, 800, size), random.normal(50, 10, size).round(1)
    job = random.choice(["clerk", "none", "owner"], size)
    risk = 2.0 * (score < 647) + 1.2 * (job == "none") - 0.08 * (income - 50) - 1.8
    columns = {
        "score": score,
        "income": pa.array(income, mask=random.random(size) < 0.1),
        "job": job,
        "proxy": score + random.integers(-30, 30, size),
        "bad": (risk + random.logistic(size=size) > 0).astype(int),
    }
    return pa.table(columns)
