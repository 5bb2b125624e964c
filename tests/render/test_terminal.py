"""The report in a pipe and on a real terminal."""

import contextlib
import io
import math
import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest
import sample_diagnoses as samples

from nandiag.diagnosis import Event, Frame, Replay
from nandiag.render import terminal
from nandiag.render.curves import sparkline


def piped(diagnosis, encoding="utf-8", **options):
    stream = io.TextIOWrapper(io.BytesIO(), encoding, newline="")
    terminal.show(diagnosis, stream, **options)
    return stream.buffer.getvalue().decode(encoding)


@pytest.fixture
def on_terminal(monkeypatch):
    """Shows a diagnosis on a pseudo-terminal of 100 columns."""
    termios = pytest.importorskip("termios")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)

    def show(diagnosis):
        reader, writer = os.openpty()
        if hasattr(termios, "tcsetwinsize"):
            termios.tcsetwinsize(writer, (40, 100))
        with open(writer, "w", encoding="utf-8") as stream:
            terminal.show(diagnosis, stream)
        output = b""
        with open(reader, "rb", buffering=0) as screen, contextlib.suppress(OSError):
            while chunk := screen.read(4096):
                output += chunk
        assert output.startswith(b"\r\n")  # So that it does not run on from a progress bar.
        return output.decode().replace("\r\n", "\n")[1:]

    return show


def test_a_backward_fault_in_full():
    assert piped(samples.BACKWARD).splitlines() == [
        "NaN at step 7 in layer distance, function PowBackward0 (backward)",
        "  train.py:9 in forward, the forward call of SqrtBackward0, where the Inf was made",
        "     8 | squared = (a - b).pow(2).sum(dim=1)",
        "  >  9 | return squared.sqrt()",
        "    10 |",
        "Why       The slope of sqrt is infinite at 0, and its input at [5] is 0.",
        "Then      Inf × 0 at [5, 0].",
        "Try       Add a small epsilon under the root: (x + 1e-12).sqrt(). (Untested.)",
        "Sample    row 5 of a batch of 16; dataset index 117",
        "Origin    Inf at step 7 in layer distance, function SqrtBackward0 (backward)",
        "          aten.div.Tensor(float32[16], float32[16]) -> float32[16], 1 Inf of 16",
        "Op        train.py:8: squared = (a - b).pow(2).sum(dim=1)",
        "          PowBackward0 returned NaN in its output 0",
        "          aten.mul.Tensor(float32[16, 8] with 8 Inf, float32[16, 8])"
        " -> float32[16, 8], 8 NaN of 128",
        "Harm      It reached the gradients at step 7: tower.0.weight, tower.0.bias and 2 more",
        "Trend     Sudden: no steady climb in the loss led up to it.",
        "          loss           ▇▆█▅▄▅▂▁  4.2 at step 0, 3.6 at step 7",
        "          gradient norm  ▃▆▁█▃▆▃!  1 at step 0, nan at step 7",
        "Proof     Confirmed: followed on the tape from origin to harm.",
        "Calls     train.py:43 <module> > train.py:34 main > train.py:20 forward"
        " > train.py:8 forward",
        "Saved     nandiag-out/checkpoint.pt",
        "Next      nandiag replay nandiag-out/checkpoint.pt --pdb",
    ]
    assert terminal.text(samples.BACKWARD) + "\n" == piped(samples.BACKWARD)


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("crowded", "NaN at step 7 on rank 1 in layer distance of model, function PowBackward0"),
        ("bad_data", "NaN at step 3, arrived in the data (field target)\n"),
        ("unpinned", "NaN or Inf reached the gradients at step 7; its origin was not found\n"),
        ("script_error", "The script failed after 1 step\nReason    KeyError: 'label'"),
        ("inconclusive", "Inconclusive after 0 steps\nReason    The script ran no step."),
        ("interrupted", "Interrupted after 12 steps\n"),
        ("reproduced", "Reproduced in float64: NaN at step 7 in layer distance"),
        ("fixed", "Not reproduced: no NaN or Inf did harm\n"),
        ("scan", "NaN or Inf in 1 of the 40 tensors of last.ckpt\n"),
    ],
)
def test_how_a_report_starts(name, line):
    assert piped(samples.ALL[name]).startswith(line)


@pytest.mark.parametrize(
    ("event", "line"),
    [
        (
            Event(2, "forward", "inf", layer="", model="net", op="aten.exp.default"),
            "Inf at step 2 in the root module of net, function aten.exp.default (forward)",
        ),
        (
            Event(2, "forward", "nan", op="aten.log.default"),
            "NaN at step 2 outside any layer, function aten.log.default (forward)",
        ),
        (
            Event(0, "state", "nan", layer="bn", model="net", tensor="bn.running_var"),
            "NaN at step 0 in layer bn, already in bn.running_var",
        ),
        (
            Event(1, "optimizer", "nan", op="aten.addcdiv_.default"),
            "NaN at step 1, function aten.addcdiv_.default (optimizer)",
        ),
    ],
)
def test_the_first_line_in_each_phase(event, line):
    assert piped(samples.with_fault(origin=event, first_nan=None)).splitlines()[0] == line


def test_a_clean_run_is_two_lines():
    assert piped(samples.CLEAN) == (
        "Clean: no NaN or Inf did harm in 100 steps\n"
        "Checked   23,000 ops, 6 modules, 4 parameters on cpu; steps counted by optimizer updates\n"
    )
    assert "in layer head at train.py:50 did no harm (3 times" in piped(samples.WARNED)


def test_a_nan_that_is_its_own_origin_is_told_once():
    report = piped(samples.with_fault(origin=samples.POW, first_nan=replace(samples.POW, why=None)))
    assert "Origin" not in report
    assert report.count("Inf × 0") == 1


def test_an_unknown_cause_shows_the_operands():
    origin = replace(samples.SQRT, cause="unknown", why=None, remedy=None)
    assert (
        "Why       No rule fits this case. The operands at [5]:\n"
        "          self: float32[16], value 0.0625, largest magnitude 0.0625\n"
        "          other: float32[16], value 0, largest magnitude 1.5\n"
    ) in piped(samples.with_fault(origin=origin, first_nan=None))


def test_replays_say_what_they_do_not_prove():
    assert "does not prove" in piped(samples.REPRODUCED)
    assert "The batch matched" in piped(samples.FIXED)
    other = Replay("different_fault", "script", batch_matched=False, recorded=samples.SQRT)
    report = piped(replace(samples.BACKWARD, replay=other))
    assert report.startswith("A different fault: NaN at step 7")
    assert "did not match" in report
    assert "Recorded: Inf at step 7 in layer distance" in report


def test_the_chain_keeps_the_innermost_library_frame():
    library = Frame("/venv/loss.py", 6, "forward"), Frame("/venv/functional.py", 9, "mse_loss")
    stack = (Frame("train.py", 3, "main", user=True), *samples.MODULE_CALL, *library)
    report = piped(samples.with_fault(first_nan=replace(samples.POW, stack=stack)))
    assert "Calls     train.py:3 main > ... > functional.py:9 mse_loss\n" in report


def test_verbose_leaves_nothing_out():
    brief, full = piped(samples.CROWDED), piped(samples.CROWDED, verbose=True)
    for detail in ("encoder.layers.299.weight", "Note number 8.", "module.py:1778", "pin_memory"):
        assert detail in full
        assert detail not in brief
    assert "(+7 more with --verbose)" in brief


def test_a_terminal_gets_colour_and_one_screen(on_terminal):
    output = on_terminal(samples.CROWDED)
    assert output.startswith("\x1b[1;31mNaN at step 7")
    lines = re.sub("\x1b.*?m", "", output).splitlines()
    assert sum(math.ceil(len(line) / 100) for line in lines) <= 32
    assert lines[-1].endswith(samples.CROWDED.next_command)


def test_no_color_and_commands_stay_whole(on_terminal, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    command = "nandiag replay " + "very long/" * 30
    output = on_terminal(replace(samples.BACKWARD, next_command=command))
    assert "\x1b" not in output
    assert command in output


def test_a_pipe_gets_no_colour_even_if_forced(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert "\x1b" not in piped(samples.BACKWARD)


@pytest.mark.parametrize("encoding", ["utf-8", "ascii", "cp1252"])
@pytest.mark.parametrize("verbose", [False, True])
def test_awkward_text_stays_text(encoding, verbose):
    for diagnosis in samples.ALL.values():
        output = piped(samples.with_text(diagnosis, samples.AWKWARD), encoding, verbose=verbose)
        for line in output.split("\n"):
            assert line.isprintable()
            assert not line.lstrip().startswith("::")
            assert "##[" not in line


def test_markup_is_not_read_on_a_terminal(on_terminal):
    output = on_terminal(replace(samples.CLEAN, notes=("[red]:smile:[/red] \x1b[2J",)))
    assert r"[red]:smile:[/red] \x1b[2J" in output


def test_sparklines():
    assert sparkline([0, 1, 2, 3, 4, 5, 6, 7, math.inf], 30) == "▁▂▃▄▅▆▇█!"
    assert sparkline([10.0**power for power in range(8)], 30) == "▁▂▃▄▅▆▇█"
    assert sparkline([1, 1, 1, 9, 1, 1, 1, math.nan], 4) == "▁█▁!"
    assert sparkline([-1.7e308, 1.7e308], 30) == "▁█"
    assert "*+@=-=._  4.2" in piped(samples.BACKWARD, "ascii")


def test_rendering_needs_no_torch():
    code = "import sys, nandiag.render, nandiag.trend; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_line_only_reads_an_inf_that_came_with_the_data():
    fault = samples.BACKWARD.fault
    origin = replace(fault.origin, phase="input", op=None, grad_fn=None)
    text = piped(replace(samples.BACKWARD, fault=replace(fault, origin=origin)))
    assert "  train.py:9 in forward, where the Inf was read\n" in text
