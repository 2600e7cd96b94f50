"""The pruner, against every subtree of small random trees and against its twin in the kernels."""

import dataclasses

import numpy as np
import pyarrow as pa
import pytest

from duckopt.fit.finalize.node_statistics import NodeStatistics
from duckopt.fit.finalize.pruning import objective, prune
from duckopt.fit.optimal.encoding import Encoding
from duckopt.fit.optimal.jobs import JobRunner, JobSpec
from duckopt.fit.optimal.multi_start import GREEDY, MultiStartSearch
from duckopt.fit.runner import Runner
from duckopt.fit.settings import FeatureRule, Settings
from duckopt.io.inputs import open_inputs
from duckopt.model.splits import Threshold
from duckopt.model.tree import Node, Tree, assemble
from duckopt.pushdown.aggregation import aggregate
from duckopt.pushdown.training_data import profile
from duckopt.tasks.regression import Regression


def random_tree(seed):
    """Some splits save nothing by themselves, as above an interaction."""
    random = np.random.default_rng(seed)

    def visit(key):
        depth, loss = key
        is_leaf = depth == 4 or (depth and random.random() < 0.2)
        left, share = loss * random.choice([1, random.uniform(0.6, 1)]), random.random()
        children = (depth + 1, left * share), (depth + 1, left * (1 - share))
        return Node(None if is_leaf else Threshold(0, 0.0, False), loss=loss), children

    return Tree(assemble((0, 1.0), visit))


def subtrees(tree, index=0):
    """The loss and the leaves of each."""
    options = [(tree.nodes[index].loss, 1)]
    if tree.nodes[index].split is not None:
        lower, upper = (subtrees(tree, child) for child in tree.children(index))
        options += [(a + b, m + n) for a, m in lower for b, n in upper]
    return options


@pytest.mark.parametrize("keeps_root", [False, True])
@pytest.mark.parametrize("max_leaves", [None, 2, 3, 5, 8])
def test_pruning_gives_the_best_subtree(keeps_root, max_leaves):
    for seed in range(10):
        tree = random_tree(seed)
        allowed = [(a, n) for a, n in subtrees(tree) if 1 + keeps_root <= n <= (max_leaves or 99)]
        for cp in (0, 0.003, 0.03, 0.3):
            pruned = prune(tree, cp, [1] * keeps_root, max_leaves)
            assert 1 + keeps_root <= len(pruned.leaves()) <= (max_leaves or 99)
            best = min(loss + cp * (n - 1) for loss, n in allowed)
            assert objective(pruned, cp) == pytest.approx(best, abs=1e-12)


@pytest.mark.parametrize("max_leaves", [None, 6])
@pytest.mark.parametrize("cp", [0.002, 0.01, 0.05])
def test_the_search_kernel_prunes_alike(cp, max_leaves):
    random = np.random.default_rng(0)
    x = random.normal(size=(400, 3))
    y = x[:, 0] + np.sign(x[:, 1] * x[:, 2]) + random.normal(size=400)
    rows = pa.table({"a": x[:, 0], "b": x[:, 1], "c": x[:, 2], "y": y})
    with open_inputs(rows, {"y": "y"}) as inputs, Runner(1) as runner:
        training = profile(inputs, None)
        task = Regression(training.rows, training.rows.targets["y"][0])
        cells = aggregate(training, task)
        settings = Settings((FeatureRule(),) * 3, max_depth=5, cp=0.0, localsearch=False)
        encoding, jobs = Encoding(cells, task, settings), JobRunner(runner)
        [grown] = MultiStartSearch(encoding, settings, jobs).run()
        # A job that is halted only costs and prunes the tree that it is given.
        problems = encoding.problems(dataclasses.replace(settings, cp=cp, max_leaves=max_leaves))
        by_kernel = jobs._execute(problems, JobSpec(grown, GREEDY, 0), np.ones(1, np.int64))
    statistics = NodeStatistics(training, task, cells)
    whole, pruned = map(
        statistics.annotate, statistics.sum([*map(encoding.tree, (grown, by_kernel))])
    )
    assert 1 < len(pruned.leaves()) < len(whole.leaves())
    assert list(pruned.splits()) == list(prune(whole, cp, max_leaves=max_leaves).splits())
