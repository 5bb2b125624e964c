"""The script that `overhead.py` times: trainee.py WORKLOAD DEVICE [DEBUGGER].

For each number on its input it trains that many steps, and prints the seconds per step. For "count"
it trains one step, and prints what that asked of the device.
"""

from __future__ import annotations

import sys
import time

import torch
from counting import count
from jobs import Job
from torch import nn
from workloads import WORKLOADS


def anomaly(model: nn.Module) -> None:
    torch.autograd.set_detect_anomaly(True)


def recipe(model: nn.Module) -> None:
    """What people write today: anomaly mode, and a NaN hook on every module."""

    def hook(module: nn.Module, inputs: object, output: object) -> None:
        if isinstance(output, torch.Tensor) and torch.isnan(output).any():
            raise RuntimeError(f"NaN in {module}")

    anomaly(model)
    for module in model.modules():
        module.register_forward_hook(hook)


def underflow_overflow(model: nn.Module) -> None:
    from transformers.debug_utils import DebugUnderflowOverflow

    DebugUnderflowOverflow(model)


DEBUGGERS = {"anomaly": anomaly, "recipe": recipe, "DebugUnderflowOverflow": underflow_overflow}


def main(name: str, device: str, debugger: str | None = None) -> None:
    torch.manual_seed(0)
    if name in WORKLOADS:
        workload = WORKLOADS[name](device)
    else:
        workload = Job(name, device, large=device != "cpu").workload()
    if debugger:
        DEBUGGERS[debugger](workload.model)
    wait = getattr(torch, torch.device(device).type).synchronize
    print(f"torch {torch.__version__}, {device}, threads: {torch.get_num_threads()}", flush=True)
    for line in sys.stdin:
        if line.strip() == "count":
            print(*count(workload.step, device), flush=True)
            continue
        start = time.perf_counter()
        for _ in range(int(line)):
            workload.step()
        wait()
        print((time.perf_counter() - start) / int(line), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
