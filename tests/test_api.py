"""`nandiag.diagnose`, and what it assumes of torch."""

import contextlib
import json
import random
import sys
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import nandiag
from nandiag.compat import required
from nandiag.engine.block import Block
from nandiag.protocol import ScriptRequest
from nandiag.tape.snapshot import dump_rng, load_rng
from nandiag.tensors.rng import RngState

pytestmark = pytest.mark.usefixtures("scratch")


def train(lr=0.1):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    optimizer.param_groups[0]["lr"] = lr
    for _ in range(3):
        with contextlib.suppress(Exception):  # Stopping must get past the code's own handlers.
            model(torch.randn(4, 2)).square().sum().backward()
            optimizer.step()
    return model, optimizer


def test_a_fault_raises_with_the_report_and_writes_its_files(scratch):
    with pytest.raises(nandiag.NonFiniteError, match="NaN at step 0") as caught:  # noqa: SIM117
        with nandiag.diagnose(out="out"):
            train(lr=float("nan"))
    assert caught.value.diagnosis.fault.reached == "parameter"
    assert json.loads((scratch / "out/report.json").read_text())["fault"]["step"] == 0
    assert nandiag.operands("out/checkpoint.pt")["result"].isnan().all()


def test_a_ruined_model_of_an_earlier_cell_is_not_blamed():
    earlier = train(lr=float("nan"))
    with nandiag.diagnose() as run:
        train()
    assert earlier[0][0].weight.isnan().all()
    assert (run.diagnosis.verdict, run.diagnosis.steps_run, run.diagnosis.notes) == ("clean", 3, ())


def test_an_unrelated_exception_passes_through():
    with pytest.raises(KeyError), nandiag.diagnose():
        train()
        raise KeyError


def state_of_torch():
    modules = [m for name, m in list(sys.modules.items()) if name in WATCHED]
    classes = [nn.Module, torch.optim.Optimizer, torch.amp.GradScaler, torch.autograd.Function]
    classes += [torch.UntypedStorage, torch.utils.data.dataloader._BaseDataLoaderIter]
    return (
        [
            {
                k: dict(v) if "_global_" in k and "hooks" in k else id(v)
                for k, v in vars(owner).items()
                if callable(v) or "_global_" in k or isinstance(v, classmethod)
            }
            for owner in modules + classes
        ],
        (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled(), torch.is_grad_enabled()),
        (torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()),
        list(warnings.filters),
    )


WATCHED = {"torch", "torch.autograd", "torch.fx.traceback", "torch.nn.modules.module"}
WATCHED |= {"torch.optim.optimizer", "torch.nn.utils", "torch.nn.utils.clip_grad"}


@pytest.mark.parametrize("lr", [0.1, float("nan")])
def test_torch_is_left_exactly_as_it_was(command, lr):
    with Block(ScriptRequest(command)):
        train()  # Torch imports and patches parts of itself at first use.
    before = state_of_torch()
    with Block(ScriptRequest(command)):
        assert state_of_torch() != before
        train(lr)
    assert state_of_torch() == before


def test_the_public_names():
    assert nandiag.__all__ == ["NonFiniteError", "diagnose", "operands"]


def test_a_torch_that_lacks_a_name_is_refused_at_once(monkeypatch):
    assert required.unsupported() is None
    monkeypatch.delattr(torch.autograd, "_engine_run_backward")
    with pytest.raises(Exception, match=r"lacks torch\.autograd\._engine_run_backward"):
        nandiag.diagnose().__enter__()


@pytest.mark.parametrize("stored", [False, True])
def test_a_random_state_includes_the_normal_that_a_generator_has_in_store(stored):
    def draw():
        return random.gauss(0, 1), np.random.randn(), torch.randn(()).item()

    np.random.seed(0)
    draw()
    state = RngState.now(None)
    drawn = draw()
    (load_rng(dump_rng(state)) if stored else state).restore()
    assert draw() == drawn


def test_watch_mode_checks_no_single_op_until_a_step_goes_wrong():
    with nandiag.diagnose(mode="watch") as run:
        train()
    assert (run.diagnosis.verdict, run.diagnosis.checked.ops) == ("clean", 0)
    with pytest.raises(nandiag.NonFiniteError) as caught, nandiag.diagnose(mode="watch"):
        train(lr=float("nan"))
    assert caught.value.diagnosis.fault.origin.phase == "optimizer"
    with pytest.raises(ValueError, match="mode must be"):
        nandiag.diagnose(mode="fast")


def test_an_earlier_wrapper_of_compile_still_runs(monkeypatch):
    """Lightning's keeps the options, and its `Fabric.setup` fails without them."""
    original = torch.compile

    def keep_options(model, **options):
        compiled = original(model, **options)
        compiled.options = options
        return compiled

    monkeypatch.setattr(torch, "compile", keep_options)
    with nandiag.diagnose(mode="run") as block:
        model = torch.compile(torch.nn.Linear(2, 1), dynamic=True)
        model(torch.ones(2)).backward()
    assert model.options == {"dynamic": True}
    assert block.diagnosis.verdict == "clean"
