"""Kernels can be called from Python, and give the same results with the JIT on and off."""

import importlib
import json
import os
import pkgutil
import subprocess
import sys

import numpy as np
import pytest
from numba.core.dispatcher import Dispatcher

import duckopt_udfs
from duckopt_udfs._numba import jit
from duckopt_udfs.common import algebra
from duckopt_udfs.common.layout import ROOT
from duckopt_udfs.search import local_search, trees
from kernels import small_fits
from kernels.support import EFFORT, Case, interpreted


def test_small_fits_with_the_jit_disabled_equal_the_compiled_ones():
    done = subprocess.run(
        [sys.executable, "-W", "error::RuntimeWarning", small_fits.__file__],
        env=os.environ | {"NUMBA_DISABLE_JIT": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "compiling" not in done.stderr
    assert json.loads(done.stdout) == pytest.approx(dict(small_fits.fits()), rel=1e-9)


@pytest.mark.parametrize("max_leaves", [5, 16])
@pytest.mark.parametrize("criterion", ["misclassification", "mse"])
def test_the_interpreted_search_makes_the_same_moves(criterion, max_leaves):
    results = []
    for search in (local_search, *interpreted("search.local_search")):
        case = Case(0, criterion, max_leaves=max_leaves)
        job = case.job._replace(effort=EFFORT._replace(n_perturbations=3))
        search.improve(case.problem, case.work, case.grid, job)
        results.append((case.leaves().tolist(), case.scratch.random[0]))
    assert results[0] == results[1]


def test_every_kernel_has_a_form_that_python_can_call():
    names = [one.name for one in pkgutil.walk_packages(duckopt_udfs.__path__, "duckopt_udfs.")]
    values = [value for name in names for value in vars(importlib.import_module(name)).values()]
    kernels = {value for value in values if isinstance(value, Dispatcher)}
    assert len(kernels) > 200
    for kernel in kernels:
        called = getattr(kernel, "_for_python", kernel)
        assert type(called) is jit._Entry or called is kernel.py_func, kernel


def test_python_calls_each_kind_of_compiled_callee():
    case = Case(0).plant(2)
    count = trees.list_nodes(case.tree, ROOT, case.scratch.nodes)
    assert case.scratch.nodes[:count].tolist() == sorted(case.nodes())
    assert trees.depth_of(node=13) == 3
    assert np.array_equal(trees.members(case.span), case.span.lists[0])
    assert algebra.dot(np.arange(4.0), np.ones(4)) == 6
