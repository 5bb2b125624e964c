"""A divergence is named only when the curves really show one."""

import math
import random

import pytest
import torch

from nandiag.diagnosis import History
from nandiag.trend import judge


def verdict(loss, **curves):
    history = History(tuple(range(len(loss))), tuple(loss), **curves)
    return judge(history, len(loss) - 1)


def train(learning_rate, steps):
    """The curves of a real regression on unscaled features, up to its first non-finite loss."""
    random_state = torch.Generator().manual_seed(0)
    weight = torch.zeros(3, requires_grad=True)
    losses, norms = [], []
    while len(losses) < steps and all(map(math.isfinite, losses)):
        x = 100 * torch.rand(4, 3, generator=random_state)
        loss = (x @ weight - x.sum(1)).pow(2).mean()
        (gradient,) = torch.autograd.grad(loss, weight)
        weight.data -= learning_rate * gradient
        losses.append(loss.item())
        norms.append(gradient.double().norm().item())
    rates = (learning_rate,) * len(losses)
    return History(tuple(range(len(losses))), tuple(losses), rates, (), tuple(norms))


@pytest.mark.parametrize("rate", [0.01, 0.0002])
def test_a_real_run_with_too_high_a_rate_diverges(rate):
    history = train(rate, 400)
    assert not math.isfinite(history.loss[-1])
    trend = judge(history, history.steps[-1])
    assert trend.kind == "divergence"
    assert trend.since_step <= 3
    assert f"learning rate (it was {rate})" in trend.remedy


def test_a_real_healthy_run_is_sudden_wherever_it_is_cut():
    history = train(0.00005, 200)
    assert {judge(history, step).kind for step in range(4, 200)} == {"sudden"}


def test_it_dates_the_climb_and_names_the_first_layer():
    def climb(since):
        return tuple(10.0 * 4 ** max(0, step - since + 1) for step in range(60))

    layers = {"stem": (3.0,) * 60, "head": climb(52), "block": climb(48)}
    trend = verdict(climb(50), activations=layers)
    assert (trend.kind, trend.since_step, trend.layer) == ("divergence", 50, "block")
    assert "from 10 to 1.05e+07" in trend.summary  # 10 * 4**10


def test_an_explosion_with_two_finite_steps():
    assert verdict([8.8, 16, 3.4e4, 1.7e15, math.inf]).kind == "divergence"


def test_gradients_decide_when_cross_entropy_only_triples():
    loss = [2.0] * 40 + [2.5, 3, 4, 5, 6, 7, 7]
    norms = tuple([1.0] * 40 + [4, 15, 60, 250, 900, 4000, 20000])
    assert verdict(loss).kind == "sudden"
    trend = verdict(loss, gradient_norm=norms)
    assert (trend.kind, trend.since_step) == ("divergence", 40)


def test_growing_gradients_under_an_improving_loss_do_not_blame_the_rate():
    loss = [-(1.3**step) for step in range(60)]
    trend = verdict(loss, gradient_norm=tuple(-value for value in loss))
    assert (trend.kind, trend.remedy) == ("growth", None)


@pytest.mark.parametrize("curve", ["activations", "gradients"])
def test_a_layer_that_climbs_under_a_flat_loss_is_growth(curve):
    climbing = tuple(10.0 * 3 ** max(0, step - 41) for step in range(50))
    trend = verdict([1.0] * 50, **{curve: {"a": (5.0,) * 50, "b": climbing}})
    assert (trend.kind, trend.since_step, trend.layer) == ("growth", 42, "b")


def test_a_slow_creep_counts_only_at_the_limit_of_float16():
    creep = tuple(15000 + 500.0 * step for step in range(100))
    assert verdict([1.0] * 100, activations={"ff": creep}).kind == "growth"
    lower = tuple(value / 10 for value in creep)
    assert verdict([1.0] * 100, activations={"ff": lower}).kind == "sudden"


@pytest.mark.parametrize(
    "loss",
    [
        pytest.param([2.0] * 30 + [1e9], id="spike at the end"),
        pytest.param([2.0] * 30 + [1e9, 2.0, 2.0], id="spike just before"),
        pytest.param([2.0] * 30 + [1e6] * 20, id="a new level"),
        pytest.param([2.0] * 30 + [20, 300, 5e3, 1e5, 50, 2, 2, 2], id="recovered"),
        pytest.param([10.0 ** (step - 12) for step in range(12)], id="near zero"),
        pytest.param([-500.0 + 10 * step for step in range(60)], id="rising through zero"),
        pytest.param([0.7 + step / 5 for step in range(100)], id="a losing generator"),
        pytest.param([step / 10 * (-1) ** step for step in range(100)], id="a swinging critic"),
    ],
)
def test_what_only_looks_like_a_divergence(loss):
    assert verdict([*loss, math.nan]).kind == "sudden"


def test_skipped_steps_and_warm_up_are_not_a_divergence():
    norms = (math.inf,) * 5 + tuple(1e-4 * 2**step for step in range(15)) + (math.nan,) * 10
    rates = tuple(step * 1e-4 for step in range(30))
    assert verdict([2.0] * 30, gradient_norm=norms, learning_rate=rates).kind == "sudden"


def test_heavy_noise_is_not_a_divergence():
    generator = random.Random(0)
    for _ in range(1000):
        sizes = [generator.lognormvariate(1, 1.5) for _ in range(generator.randint(5, 60))]
        assert verdict(sizes, gradient_norm=tuple(sizes)).kind != "divergence"


def test_steps_after_the_origin_are_ignored():
    loss = (1.0,) * 10 + tuple(10.0**power for power in range(1, 11))
    history = History(tuple(range(20)), loss)
    assert (judge(history, 9).kind, judge(history, 19).kind) == ("sudden", "divergence")


def test_a_thinned_history_is_dated_by_its_steps():
    steps = (0, 1000, 2000, 3000, 4000, 4001, 4002, 4003)
    assert judge(History(steps, (2, 2, 2, 2, 50, 1e3, 1e5, 1e8)), 4003).since_step == 4000


@pytest.mark.parametrize("loss", [[], [1.0, 1e20, math.inf], [None] * 20, [math.nan] * 20])
def test_too_little_history(loss):
    assert verdict(loss).kind == "unknown"
