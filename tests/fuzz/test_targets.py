"""The fuzzers' checks, with no fuzzer: on the kept inputs, and on seeded mutations of the seeds."""

import importlib.util
import random

import pytest
from fuzz import _inputs
from hypothesis import given, settings
from hypothesis import strategies as st

KEPT = [path for name in _inputs.TARGETS for path in _inputs.kept(name)]


def target(name):
    return importlib.import_module(f"fuzz.{name}")


@pytest.mark.parametrize("path", KEPT, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_an_input_that_once_showed_a_fault(path):
    target(path.parent.name).check(path.read_bytes())


@pytest.mark.parametrize("name", _inputs.TARGETS)
def test_every_seed_is_accepted(name):
    """Or the fuzzer would explore only the first refusal."""
    assert [seed for seed in target(name).SEEDS if not target(name).check(seed)] == []


@pytest.mark.parametrize("name", _inputs.TARGETS)
def test_what_it_covers_exists(name):
    """Or its campaign could not start."""
    assert all(importlib.util.find_spec(f"fumehood.{module}") for module in target(name).COVERS)


@pytest.mark.parametrize("name", _inputs.TARGETS)
@settings(derandomize=True, deadline=None, database=None, max_examples=50)
@given(st.integers(0, 999), st.lists(st.integers(0, 1 << 32), min_size=1, max_size=3))
def test_mutated_seeds(name, which, changes):
    seeds = target(name).SEEDS
    data = seeds[which % len(seeds)]
    for change in changes:
        data = _inputs.mutate(data, random.Random(change))
    target(name).check(data)
