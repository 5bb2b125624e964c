"""Time whole training steps under each tool, in alternating runs, as ratios to plain PyTorch."""

from __future__ import annotations

import argparse
import contextlib
import gc
import random
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import torch
from torch import nn
from workloads import WORKLOADS, Workload

from nandiag.job import Job
from nandiag.session.block import Block

Tool = Callable[[nn.Module], AbstractContextManager[object]]


@contextlib.contextmanager
def recipe(model: nn.Module) -> Iterator[None]:
    """What people write today: anomaly mode, and a NaN hook on every module."""

    def hook(module: nn.Module, inputs: object, output: object) -> None:
        if isinstance(output, torch.Tensor) and torch.isnan(output).any():
            raise RuntimeError(f"NaN in {module}")

    with contextlib.ExitStack() as undo, torch.autograd.detect_anomaly():
        for module in model.modules():
            undo.enter_context(module.register_forward_hook(hook))
        yield


@contextlib.contextmanager
def underflow_overflow(model: nn.Module) -> Iterator[None]:
    from transformers.debug_utils import DebugUnderflowOverflow

    DebugUnderflowOverflow(model)
    yield
    for module in model.modules():  # It keeps no handles to remove its hooks by.
        module._forward_hooks.clear()


@contextlib.contextmanager
def nandiag(command: str) -> Iterator[None]:
    """The session that the command runs, with its capture and history on."""
    with Block(Job(command)) as block:  # type: ignore[arg-type]
        yield
    assert block.answer.diagnosis.verdict == "clean", block.answer.diagnosis


TOOLS: dict[str, Tool] = {
    "plain": lambda model: contextlib.nullcontext(),
    "plain again": lambda model: contextlib.nullcontext(),  # Shows the noise.
    "anomaly": lambda model: torch.autograd.detect_anomaly(),
    "recipe": recipe,
    "DebugUnderflowOverflow": underflow_overflow,
    "run": lambda model: nandiag("run"),
    "watch": lambda model: nandiag("watch"),
}


def time_steps(workload: Workload, tool: Tool, steps: int, device: torch.device) -> float:
    """Mean seconds per step, so that work done only now and then is paid for too."""
    wait = (lambda: None) if device.type == "cpu" else getattr(torch, device.type).synchronize
    with tool(workload.model):
        for _ in range(2):
            workload.step()
        wait()
        start = time.perf_counter()
        for _ in range(steps):
            workload.step()
        wait()
        return (time.perf_counter() - start) / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS)[1:])
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--seconds", type=float, default=0.4, help="of plain steps per run")
    options = parser.parse_args()
    device = torch.device(options.device)
    default = (
        ["transformer", "conv", "mlp", "deep_mlp"] if device.type == "cpu" else ["gpt2", "mlp"]
    )
    warnings.simplefilter("ignore")
    print(f"torch {torch.__version__}, {device}, {torch.get_num_threads()} threads\n")
    print(
        f"| workload | plain | {' | '.join(options.tools)} |\n|{'---|' * (len(options.tools) + 2)}"
    )
    for name in options.workloads or default:
        torch.manual_seed(0)
        workload = WORKLOADS[name](options.device)
        steps = max(3, int(options.seconds / time_steps(workload, TOOLS["plain"], 3, device)))
        times: dict[str, list[float]] = {tool: [] for tool in ["plain", *options.tools]}
        for index in range(options.rounds):
            for tool in random.Random(index).sample(list(times), len(times)):
                gc.collect()
                times[tool].append(time_steps(workload, TOOLS[tool], steps, device))
        ratios = (
            statistics.median(own / plain for own, plain in zip(times[tool], times["plain"]))
            for tool in options.tools
        )
        cells = " | ".join(f"{ratio:.2f}×" for ratio in ratios)
        print(
            f"| {name} | {statistics.median(times['plain']) * 1e3:.3g} ms | {cells} |", flush=True
        )


if __name__ == "__main__":
    main()
