"""What `help()` tells a user."""

import doctest
import inspect
from pathlib import Path

import pytest

import duckopt
from duckopt.catalog.storage import learner_classes

ROOT = Path(__file__).parents[2]
CLASSES = [*learner_classes().values(), duckopt.RewardEstimator, duckopt.GridSearch]


@pytest.mark.parametrize("cls", CLASSES, ids=lambda cls: cls.__name__)
def test_help_has_every_parameter_and_an_example_that_runs(cls, monkeypatch):
    monkeypatch.chdir(ROOT)
    for name in inspect.signature(cls.__init__).parameters.keys() - {"self"}:
        assert f"\n{name} : " in inspect.getdoc(cls)
    names = {"duckopt": duckopt, cls.__name__: cls}
    example = doctest.DocTestParser().get_doctest(cls.__doc__, names, cls.__name__, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted
    assert not failed


@pytest.mark.parametrize("cls", CLASSES, ids=lambda cls: cls.__name__)
def test_every_argument_of_a_public_method_is_described(cls):
    for name, method in inspect.getmembers(cls, inspect.isfunction):
        if not name.startswith("_"):
            for argument in inspect.signature(method).parameters.keys() - {"self"}:
                assert f"\n{argument} : " in inspect.getdoc(method), (name, argument)
