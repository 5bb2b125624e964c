"""Moving a script to an accelerator. Run as a script, this file plays the scenarios on one."""

import json
import os
import subprocess
import sys
import traceback
from contextlib import ExitStack
from pathlib import Path

import pytest
import second_device
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from nandiag import devices
from nandiag.errors import UsageError

SECOND = second_device.NAME
SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)
    return function


def placed(undo):
    return devices.place(devices.resolve(SECOND), undo)


def train(device="cpu", workers=0):
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(8, 4), torch.arange(8) % 2)
    generator = torch.Generator().manual_seed(0)
    loader = DataLoader(data, 4, shuffle=True, generator=generator, num_workers=workers)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 2)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    criterion = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0]))
    losses = []
    for x, y in loader:
        loss = criterion(model(x.to(device)) + torch.randn(2), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(float(loss.detach().numpy()))
    moments = [state["exp_avg"] for state in optimizer.state.values()]
    return losses, {t.device.type for t in (*model.state_dict().values(), *moments, loss)}


@scenario
def the_device_rejects_mixed_operands(undo):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2).to(SECOND) + torch.ones(2)


@scenario
def absent_indices_are_refused(undo):
    assert devices.resolve(f"{SECOND}:0") == torch.device(SECOND, 0)
    for index in (1, 256):
        with pytest.raises(UsageError, match=f"Devices here: cpu.*, {SECOND}:0"):
            devices.resolve(f"{SECOND}:{index}")


@scenario
def training_moves_and_gives_the_same_losses(undo):
    losses, _ = train()
    placement = placed(undo)
    for options in ({}, {"device": "cuda:1"}, {"workers": 1}):
        assert train(**options) == (pytest.approx(losses, rel=1e-4), {SECOND})
    assert placement.substitutions[0].startswith(f"parameters and buffers were moved to {SECOND}")
    undo.close()
    assert train() == (losses, {"cpu"})


@scenario
def a_script_that_needs_no_help_is_left_alone_until_it_does(undo):
    def two_steps(model, x):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(2):
            model(x).sum().backward()
            optimizer.step()
        return model.weight.grad.device.type, torch._C._len_torch_function_stack()

    placed(undo)
    assert two_steps(nn.Linear(2, 1).to(SECOND), torch.ones(1, 2).to(SECOND)) == (SECOND, 0)
    assert two_steps(nn.Linear(2, 1), torch.ones(1, 2)) == (SECOND, 1)
    undo.close()
    assert torch._C._len_torch_function_stack() == 0


@scenario
def bare_weights_move(undo):
    placed(undo)
    w = torch.ones(2, requires_grad=True)
    (w * torch.tensor([2.0, 4.0])).sum().backward()
    with torch.no_grad():
        w -= 0.5 * w.grad
    assert (w.device.type, w.tolist()) == (SECOND, [0, -1])


@scenario
def a_model_first_used_for_inference_still_trains(undo):
    placed(undo)
    model = nn.Linear(2, 1)
    with torch.inference_mode():
        assert model(torch.ones(1, 2)).device.type == SECOND
    model(torch.ones(1, 2)).sum().backward()
    assert model.weight.grad.tolist() == [[1, 1]]


@scenario
def writes_reach_the_tensor_that_was_meant(undo):
    placed(undo)
    moved, log = torch.ones(2, device="cuda"), torch.zeros(3, 2)
    log[0] = moved
    log[1].add_(moved, alpha=2)
    torch.mul(moved, 3, out=log[2])
    assert (log.is_cpu, log[:, 0].tolist()) == (True, [1, 2, 3])
    assert log[moved.long()].tolist() == [[2, 2], [2, 2]]
    assert torch.stack([moved.sum(), torch.tensor(5.0)]).tolist() == [2, 5]
    assert moved.cpu().is_cpu


@scenario
def cpu_generators_draw_the_same_numbers(undo):
    def seeded():
        return torch.Generator().manual_seed(1)

    expected = torch.rand(3, generator=seeded()).tolist()
    placed(undo)
    for drawn in (
        torch.rand(3, device="cuda", generator=seeded()),
        torch.empty(3, device=SECOND).uniform_(generator=seeded()),
        nn.init.uniform_(nn.Parameter(torch.empty(3, device=SECOND)), generator=seeded()),
    ):
        assert (drawn.device.type, drawn.tolist()) == (SECOND, expected)


@scenario
def packed_lengths_stay_on_the_cpu(undo):
    placed(undo)
    lengths = torch.tensor([3, 2], device=SECOND)
    packed = nn.utils.rnn.pack_padded_sequence(torch.ones(3, 2, 1), lengths)
    output, lengths = nn.utils.rnn.pad_packed_sequence(nn.RNN(1, 1)(packed)[0])
    assert (output.device.type, lengths.tolist(), output[2, 1].item()) == (SECOND, [3, 2], 0)


@scenario
def recomputation_in_backward_is_moved_too(undo):
    placed(undo)
    for reentrant in (False, True):
        w = torch.ones(2, device=SECOND, requires_grad=True)
        y = checkpoint(lambda w: w * w * torch.tensor([2.0, 3.0]), w, use_reentrant=reentrant)
        y.sum().backward()
        assert w.grad.tolist() == [4, 6]


@scenario
def autocast_and_the_scaler_follow(undo):
    placed(undo)
    model, scaler = nn.Linear(1, 1), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for named, dtype in (("cpu", torch.bfloat16), ("cuda", torch.float16)):
        with torch.autocast(named):
            output = model(torch.ones(1, 1))
        assert (output.device.type, output.dtype) == (SECOND, dtype)
    scaler.scale(output.float().sum()).backward()  # 65,536 overflows.
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 32_768


@scenario
def a_dispatch_mode_sees_the_moved_ops(undo):
    seen = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.aten.addmm.default:
                seen.update(t.device.type for t in args)
            return op(*args, **(kwargs or {}))

    placed(undo)
    with Watch():
        train()
    assert seen == {SECOND}


@scenario
def what_cannot_move_is_an_obstacle(undo):
    placement = placed(undo)
    moved = torch.ones(2, device=SECOND)
    scripted = torch.jit.CompilationUnit("def f(x):\n    return x + torch.ones(2)\n").f
    with pytest.raises(RuntimeError) as caught:
        scripted(moved)
    assert f"moved to {SECOND} at test_moving.py:" in placement.obstacle(caught.value)
    with pytest.raises(RuntimeError) as caught:
        F.linear(moved, torch.ones(3, 3))
    assert placement.obstacle(caught.value) is None


@pytest.fixture(scope="module")
def failures():
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, Path(__file__).parents[1:3]))
    }
    done = subprocess.run(
        [sys.executable, __file__], env=environment, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.skipif(not second_device.SUPPORTED, reason="this torch has no Python backends")
@pytest.mark.parametrize("name", [function.__name__ for function in SCENARIOS])
def test_on_a_second_device(failures, name):
    if name in failures:
        pytest.fail(failures[name], pytrace=False)


if __name__ == "__main__":
    second_device.install()
    failed = {}
    for function in SCENARIOS:
        try:
            with ExitStack() as undo:
                function(undo)
        except BaseException:
            failed[function.__name__] = traceback.format_exc()
    print(json.dumps(failed))
