"""A simulated trial whose best treatment is known."""

import numpy as np
import pandas as pd


def trial(n_rows, seed=0, bias=0.3):
    """The ill get the drug more often and fare worse. It helps only those with a high marker."""
    random = np.random.default_rng(seed)
    illness, marker, noise = random.random((3, n_rows))
    is_treated = random.random(n_rows) < np.where(illness > 0.5, 0.5 + bias, 0.5 - bias)
    effect = np.where(marker > 0.6, 1, -1)
    health = -3 * (illness > 0.5) + is_treated * effect + random.normal(0, 0.5, n_rows)
    rows = pd.DataFrame({"illness": illness, "marker": marker, "noise": noise})
    return rows.assign(given=np.where(is_treated, "drug", "placebo"), health=health)


def planted(rows):
    return np.where(rows.marker > 0.6, "drug", "placebo")
