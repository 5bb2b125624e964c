"""Each cause is found in a real faulty step, and its remedy removes the fault."""

import gc
import re
from pathlib import Path

import pytest
import torch
from cause_examples import EXAMPLES, NAN, Model
from torch import nn

import nandiag
from nandiag.causes.rules import RULES

pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")

WITHOUT_RULE = {
    *("nonfinite_input", "nonfinite_state", "loss_scale_collapse", "only_when_compiled"),
    *("uninitialised_parameter", "kernel_fault", "not_repeatable"),
    *("custom_kernel", "inside_cuda_graph", "unknown"),
}


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """Each run searches the heap for models, which takes most of the time of a tiny one."""
    torch.optim.SGD([nn.Parameter()])  # The first optimizer imports much of torch.
    gc.freeze()
    yield
    gc.unfreeze()


def fault_of(run):
    gc.collect()  # The ruined models of earlier tests.
    with pytest.raises(nandiag.NonFiniteError) as caught, nandiag.diagnose():
        run()
    return caught.value.diagnosis.fault


def assert_clean(run):
    gc.collect()
    with nandiag.diagnose():
        run()


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.cause)
def test_the_cause_is_found_and_its_remedy_works(example):
    fault = fault_of(example.faulty.prepare())
    event = fault.first_nan if example.first_nan else fault.origin
    assert event.cause == example.cause
    assert example.why in event.why
    assert example.remedy in event.remedy
    assert_clean(example.fixed.prepare())


def test_every_cause_has_an_example():
    assert {example.cause for example in EXAMPLES} == {rule.cause for rule in RULES}


def test_every_cause_has_one_row_in_the_docs():
    page = (Path(__file__).parents[2] / "docs/reference/causes.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE)
    assert sorted(rows) == sorted({rule.cause for rule in RULES} | WITHOUT_RULE)


def train(model, *batch):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    model(*batch).sum().backward()
    optimizer.step()


def test_bad_data():
    model, batch = nn.Linear(2, 1), torch.tensor([[1, 2], [NAN, 4]])
    origin = fault_of(lambda: train(model, batch)).origin
    assert origin.cause == "nonfinite_input"
    assert "already held NaN" in origin.why
    assert "torch.nan_to_num" in origin.remedy
    assert_clean(lambda: train(nn.Linear(2, 1), torch.nan_to_num(batch)))


def test_bad_state():
    model = nn.Linear(2, 1)
    model.load_state_dict({"weight": torch.tensor([[1, NAN]])}, strict=False)
    origin = fault_of(lambda: train(model, torch.ones(3, 2))).origin
    assert origin.cause == "nonfinite_state"
    assert "weight already held NaN" in origin.why
    model.zero_grad()
    model.reset_parameters()
    assert_clean(lambda: train(model, torch.ones(3, 2)))


def test_a_collapsing_loss_scale_keeps_the_arithmetic_cause():
    def train_scaled(function):
        model = Model(torch.zeros(1), function)
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
        for _ in range(5):
            optimizer.zero_grad()
            scaler.scale(model().sum()).backward()
            scaler.step(optimizer)
            scaler.update()

    origin = fault_of(lambda: train_scaled(torch.sqrt)).origin
    assert origin.cause == "sqrt_gradient_at_zero"
    assert "no loss scale cures this" in origin.why
    assert_clean(lambda: train_scaled(lambda x: (x + 1e-8).sqrt()))
