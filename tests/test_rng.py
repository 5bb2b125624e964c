"""Which random states are read anew in each step."""

import itertools
import random

import numpy as np
import pytest
import torch

from nandiag.tensors.rng import RngReader

DRAWS = {"python": random.random, "numpy": np.random.rand, "torch": lambda: torch.rand(()).item()}


def after_quiet_steps(clock):
    reader = RngReader(clock)
    for _ in range(1000):
        reader.read(None)
    return reader


def is_exact(reader, draw):
    state, number = reader.read(None), draw()
    state.restore()
    return draw() == number


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_the_first_steps_are_exact_however_fast(draw):
    reader = RngReader(lambda: 0.0)
    for _ in range(100):
        reader.read(None)
    assert all(is_exact(reader, draw) for _ in range(500))


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_slow_steps_are_exact_whenever_the_draws_begin(draw):
    reader = after_quiet_steps(itertools.count(step=0.1).__next__)
    assert all(is_exact(reader, draw) for _ in range(5))


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_fast_steps_are_exact_from_soon_after_a_late_first_draw(draw):
    reader = after_quiet_steps(itertools.count(step=0.001).__next__)
    exact = [is_exact(reader, draw) for _ in range(200)]
    assert exact[0] and all(exact[22:])


def test_a_generator_that_is_left_alone_is_seldom_read():
    reader = after_quiet_steps(itertools.count(step=0.001).__next__)
    states = [reader.read(None) for _ in range(200)]
    assert len({id(state.numpy) for state in states}) <= 11
    assert len({id(state.python) for state in states}) <= 11
