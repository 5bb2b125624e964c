"""`--debug`, `--version`, the table of patches, and what becomes of nandiag's own bugs."""

import logging
import re
import subprocess
from contextlib import ExitStack
from importlib import metadata
from pathlib import Path

import pytest
import torch
from running import NANDIAG, diagnose, environment, nandiag, write

from nandiag import causes, devices
from nandiag.agent.tracebacks import is_our_bug
from nandiag.causes.registry import Rule
from nandiag.compat.patch_table import PATCHES
from nandiag.engine.block import Block
from nandiag.protocol import ScriptRequest

pytestmark = pytest.mark.usefixtures("scratch")

NAN_LOSS = "(nn.Linear(1, 1)(torch.ones(1)).abs() * -1).sqrt().sum().backward()"
# Only an older torch, or a machine with another accelerator, gets these.
ELSEWHERE = re.compile(
    r"HigherOrderOperator|Trainer\.|torch\.((backends\.)?(mps|xpu)\.|vander|jit\.trace)"
)


def patched(log):
    return set(re.findall(r"patched (\S+):", log))


def listed(*times):
    targets = {target for patch in PATCHES if patch.when in times for target in patch.targets}
    return {target for target in targets if not ELSEWHERE.match(target)}


@pytest.mark.parametrize(("command", "when"), [("run", ["trace"]), ("watch", ["watch", "ranks"])])
def test_debug_logs_the_patches_of_the_table_and_no_others(command, when):
    script = """
        import safetensors.torch, torch.distributed.fsdp
        torch.compile(nn.Linear(1, 1), backend="eager")(torch.ones(1))
    """
    result = nandiag(command, write(script), "--debug")
    assert result.code == 0
    assert "not in the table" not in result.err
    found = {target for target in patched(result.err) if not ELSEWHERE.match(target)}
    assert found == listed("command", "always", *when)


def test_the_table_has_the_patches_of_device(caplog):
    with caplog.at_level(logging.DEBUG, "nandiag"), ExitStack() as undo:
        devices.place(torch.device("cpu"), undo)
    assert "not in the table" not in caplog.text
    assert "patched Tensor.cuda: a script can name a device here" in caplog.text


def test_debug_logs_decisions_and_is_silent_without_the_flag():
    script = write(f"import logging; logging.basicConfig(level=0)\n{NAN_LOSS}")
    logged = nandiag("run", script, "--debug").err
    assert "from_the_tracer: origin aten.sqrt" in logged
    assert re.search(r"nandiag\[\d+\] .*the rule for \w+ holds", logged)
    quiet = nandiag("run", script)
    assert quiet.code == 1
    assert "patched" not in quiet.err


def test_version_names_nandiag_torch_and_python():
    out = subprocess.check_output([*NANDIAG, "--version"], text=True, env=environment())
    assert f"torch {metadata.version('torch')}, Python 3." in out


def test_a_rule_that_raises_is_reported_to_the_tests_and_costs_no_answer(
    monkeypatch, swallowed_bugs
):
    monkeypatch.setattr(causes, "RULES", [Rule("broken", (), lambda op: 1 / 0), *causes.RULES])
    assert diagnose(NAN_LOSS).fault.origin.cause not in ("broken", "unknown")
    assert "ZeroDivisionError" in swallowed_bugs[0]
    swallowed_bugs.clear()


def test_a_bug_of_ours_says_so_and_what_to_attach():
    script = write(
        """
        from nandiag.trace import op_buffer
        del op_buffer.Segment
        for _ in range(3): nn.Linear(1, 1)(torch.ones(1)).sum().backward()
        """
    )
    result = nandiag("run", script)
    assert result.code == 5
    for part in ("NameError", "a bug in nandiag", "--debug", "torch 2."):
        assert part in result.err


def test_a_torch_that_lacks_a_name_is_refused_before_anything_binds_it():
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("import torch; del torch._C._current_autograd_node")
    path = f"{environment()['PYTHONPATH']}:{Path('site').resolve()}"
    for words in (["run", write("print('started')")], ["replay", "train.py"]):
        result = nandiag(*words, env={"PYTHONPATH": path})
        assert result.code == 2
        assert "lacks torch._C._current_autograd_node" in result.err
        assert "started" not in result.out


class ReturnsNoTensor(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.mark_dirty(x)
        return x + 1


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x @ torch.ones(5),
        lambda x: x.view(5),
        lambda x: x.numpy(),
        lambda x: x.add(None),
        lambda x: x.sum().backward(None, no_such_argument=1),
        lambda x: torch.multinomial(-x.detach(), 1),
        lambda x: torch.frombuffer(bytearray(4), dtype=torch.uint8).untyped_storage().resize_(9),
        lambda x: ReturnsNoTensor.apply(x * 1),
        lambda x: torch.save(),
        lambda x: torch.optim.SGD([x], 0.1).step(lambda needs_one: 0),
        lambda x: torch.nn.utils.clip_grad_norm_(None, 1),
    ],
)
def test_a_scripts_mistake_is_not_our_bug_although_our_wrapper_is_its_last_frame(command, mistake):
    with pytest.raises((RuntimeError, TypeError)) as caught, Block(ScriptRequest(command)):
        torch.nn.Linear(1, 1)(torch.ones(1))
        mistake(torch.ones(2, requires_grad=True))
    assert not is_our_bug(caught.value)
