"""The buffers that hyperplanes and linear leaves need, beside the search's own."""

from typing import NamedTuple

import numpy as np

from duckopt_udfs.common.layout import Bytes, Flags, Floats, Indices, Ints

# The most inputs in one hyperplane.
MAX_INPUTS = 128
SCAN_BINS = 512
SAMPLE = 256
# Thresholds or groups of levels that a stump with linear leaves compares, per feature.
MODEL_BLOCKS = 16
# Cells whose moments are summed together.
RUN = 128


class DesignMatrix(NamedTuple):
    """One node's choice of hyperplane, as a weighted classification of the cells with a regret.

    A *slot* holds an input, centred and scaled for these cells. Slot 0 is the constant 1. A cell's
    *margin* is its weighted sum, and it goes to the upper child if that is positive.
    """

    size: Ints  # (2,): the slots and the cells in use
    columns: Floats  # (slot, position), with 0 for missing
    absences: Bytes  # (slot, position)
    members: Indices  # (position,): the cell. Every long enough prefix is an even sample
    regrets: Floats  # (position,), with a mean size of 1
    active: Floats  # (position,): the regrets as weighted in the current step
    margins: Floats  # (position,)
    steps: Floats  # (position,): a change to the margins
    curvatures: Floats  # (position,)
    places: Indices  # (position,)
    inputs: Ints  # (slot,)
    centres: Floats  # (slot,)
    spreads: Floats  # (slot,)
    missing_regrets: Floats  # (slot,): what missing values make unavoidable; -1 if none
    is_used: Flags  # (slot,): whether a smooth fit may use it
    direction: Floats  # (slot,)
    weights: Floats  # (3, slot): the best plane so far, and two to work on
    factor: Floats  # (slot, slot): of the last smooth fit's Hessian
    inverse: Floats  # (slot, slot)
    sample: Floats  # (slot, position): the cells that a Hessian is estimated from
    bins: Floats  # (SCAN_BINS,)
    scores: Floats  # (input,)
    is_open: Flags  # (input,): whether the node may read it


class LeafWorkspace(NamedTuple):
    """For fitting linear leaves. `leaf_models` describes the rows of a matrix of moments."""

    leaves: Ints  # (cell,)
    ends: Ints  # (node,)
    columns: Floats  # (regressor, position in a run)
    weights: Floats  # (position in a run,)
    weighted: Floats  # (position in a run,)
    moments: Floats  # (node, row, regressor)
    blocks: Floats  # (MODEL_BLOCKS + 3, row, regressor)
    models: Floats  # (2, sum, regressor)
    matrices: Floats  # (2, regressor, regressor)
    vectors: Floats  # (6, regressor)
    active: Ints  # (regressor,)
    scores: Floats  # (sum,)
    members: Indices  # (cell,)
    within: Indices  # (cell + 1,)
    residuals: Floats  # (cell,)


def new_leaf_workspace(
    n_sums: int, width: int, n_grams: int, n_cells: int = 0, n_nodes: int = 0
) -> LeafWorkspace:
    """Allocate for `width` regressors."""
    n_rows = n_sums + 1 + n_grams * width
    return LeafWorkspace(
        leaves=np.zeros(n_cells, np.int64),
        ends=np.zeros(n_nodes, np.int64),
        columns=np.zeros((width, RUN + 8)),
        weights=np.zeros(RUN),
        weighted=np.zeros(RUN),
        moments=np.zeros((n_nodes, n_rows, width)),
        blocks=np.zeros((MODEL_BLOCKS + 3, n_rows, width)),
        models=np.zeros((2, n_sums, width)),
        matrices=np.zeros((2, width, width)),
        vectors=np.zeros((6, width)),
        active=np.zeros(width, np.int64),
        scores=np.zeros(n_sums),
        members=np.zeros(n_cells, np.uint32),
        within=np.zeros(n_cells + 1, np.uint32),
        residuals=np.zeros(n_cells),
    )


def new_design_matrix(n_cells: int, n_inputs: int) -> DesignMatrix:
    """Allocate for nodes of up to `n_cells` cells. Unused pages cost nothing."""
    n_slots = min(n_inputs, MAX_INPUTS) + 1
    return DesignMatrix(
        size=np.zeros(2, np.int64),
        columns=np.zeros((n_slots, n_cells)),
        absences=np.zeros((n_slots, n_cells), np.uint8),
        members=np.zeros(n_cells + 1, np.uint32),
        regrets=np.zeros(n_cells),
        active=np.zeros(n_cells),
        margins=np.zeros(n_cells),
        steps=np.zeros(n_cells),
        curvatures=np.zeros(n_cells),
        places=np.zeros(n_cells + 1, np.uint32),
        inputs=np.zeros(n_slots, np.int64),
        centres=np.zeros(n_slots),
        spreads=np.zeros(n_slots),
        missing_regrets=np.zeros(n_slots),
        is_used=np.zeros(n_slots, bool),
        direction=np.zeros(n_slots),
        weights=np.zeros((3, n_slots)),
        factor=np.zeros((n_slots, n_slots)),
        inverse=np.zeros((n_slots, n_slots)),
        sample=np.zeros((n_slots, SAMPLE + 4 * n_slots + 8)),
        bins=np.zeros(SCAN_BINS),
        scores=np.zeros(n_inputs),
        is_open=np.ones(n_inputs, bool),
    )
