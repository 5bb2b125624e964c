"""The random state that is kept of each step is exact, whenever the script begins to draw."""

import random

import numpy as np
import pytest
import torch

from nandiag.tensors.rng import RngReader

DRAWS = {
    "python": random.random,
    "python's normal numbers, which come in pairs": lambda: random.gauss(0, 1),
    "numpy": np.random.rand,
    "numpy's normal numbers, which come in pairs": np.random.randn,
    "torch": lambda: torch.rand(()).item(),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_it_is_exact_from_a_late_first_draw_on(draw):
    reader = RngReader()
    for _ in range(1000):
        reader.read(None)
    for _ in range(700):
        state, number = reader.read(None), draw()
        state.restore()
        assert draw() == number


def test_numpys_generator_is_not_read_again_while_it_is_left_alone():
    np.random.seed(0)
    reader = RngReader()
    assert reader.read(None).numpy is reader.read(None).numpy
