"""Peak memory, its growth over a long run, and the cost of a capture, through the real command."""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# It reports on itself, so that the figures are the training process's own.
PRELUDE = """
import resource, sys, time, torch, torch._dynamo
from torch import nn
def resident(): return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
imports = resident()
"""
LARGE = """
model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(int(sys.argv[3]))))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=sys.argv[2] == "fused")
for step in range(4):
    fails = sys.argv[1] if step == 3 else None
    out = model(torch.randn(8, 2048)) * (fails != "backward")
    loss = out.square().sum().sqrt()
    optimizer.zero_grad()
    print("began", time.time(), flush=True)
    loss.backward()
    if fails == "update": model[len(model) // 2].weight.grad.add_(1e25)
    optimizer.step()
print("figure", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - imports)
"""
LONG = """
model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1))
optimizer = torch.optim.AdamW(model.parameters())
steps, training = int(sys.argv[1]), sys.argv[2] == "training"
for step in range(steps):
    if step == steps // 10: early = resident()
    with torch.set_grad_enabled(training):
        loss = model(torch.randn(4, 8)).square().mean()
    if training:
        optimizer.zero_grad(); loss.backward(); optimizer.step()
print("figure", resident() - early)
"""
# One batch in a hundred is bad, in one of three ways.
SOAK = """
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 1))
optimizer, steps = torch.optim.AdamW(model.parameters()), int(sys.argv[1])
for step in range(steps):
    if step == steps // 10: early = resident()
    x, way = torch.randn(32, 8), step // 100 % 3 if step % 100 == 50 else None
    y, mask = x.sum(1, keepdim=True), torch.ones(32, 1) * (way != 0)
    if way == 1: x = x.log()
    loss = ((model(x) - y).square() * mask).sum() / mask.sum()
    loss = (loss * (way != 2)).sqrt()
    optimizer.zero_grad(); loss.backward(); optimizer.step()
print("figure", resident() - early)
x = torch.randn(4096, 8)
print("error", (model.eval()(x) - x.sum(1, keepdim=True)).square().mean().item() / 8)
"""
LAYER_BYTES = 3 * 4 * (2048 * 2048 + 2048)  # Weights and two moments.
BATCH_BYTES = 8 * 2048 * 4


def run(folder: Path, tool: str, source: str, *args: str, flags: str = "") -> dict[str, float]:
    (folder / "train.py").write_text(PRELUDE + source)
    start = ["-m", "nandiag", tool, "train.py", *flags.split(), "--"]
    start = ["train.py"] if tool == "python" else start
    done = subprocess.run(
        [sys.executable, *start, *args], cwd=folder, capture_output=True, text=True
    )
    lines = (line.split() for line in done.stdout.splitlines())
    named = (["figure"], ["began"], ["error"])
    return {words[0]: float(words[1]) for words in lines if words[:1] in named}


def peak(folder: Path, layers: int) -> None:
    for kind in ("default", "fused"):
        plain, *others = (
            run(folder, t, LARGE, "", kind, str(layers))["figure"]
            for t in ("python", "run", "watch")
        )
        ratios = f"run {others[0] / plain:.2f}×, watch {others[1] / plain:.2f}×"
        print(f"peak, {kind} AdamW: python {plain / 2**20:,.0f} MiB above the imports, {ratios}")


def capture(folder: Path, layers: int) -> None:
    for place in ("backward", "update"):
        began = run(folder, "run", LARGE, place, "default", str(layers))["began"]
        captured = time.time()
        words = ["-m", "nandiag", "replay", "nandiag-out/checkpoint.pt", "--json", "replay.json"]
        subprocess.run([sys.executable, *words], cwd=folder, capture_output=True)
        replayed = time.time()
        outcome = json.loads((folder / "replay.json").read_text())["replay"]["outcome"]
        path = folder / "nandiag-out/checkpoint.pt"
        share = path.stat().st_size / (layers * LAYER_BYTES + BATCH_BYTES)
        print(
            f"fault in {place}: {captured - began:.1f} s from backward() to the report, "
            f"file {share:.2f}× the state and batch, "
            f"replay {replayed - captured:.1f} s ({outcome})"
        )
        path.unlink()


def growth(folder: Path, steps: int) -> None:
    for kind in ("training", "evaluation"):
        grown = {t: run(folder, t, LONG, str(steps), kind)["figure"] for t in ("run", "watch")}
        figures = ", ".join(f"{tool} {size / 2**20:+.1f} MiB" for tool, size in grown.items())
        print(f"growth over the last 90% of {steps:,} {kind} steps: {figures}")


def soak(folder: Path, steps: int) -> None:
    for tool in ("run", "watch"):
        found = run(folder, tool, SOAK, str(steps), flags="--on-fault skip --json soak.json")
        report = json.loads((folder / "soak.json").read_text())
        counts = [fault["count"] for fault in (report["fault"], *report["later_faults"])]
        print(
            f"soak, {tool}: {report['skipped_updates']} of {report['steps_run']:,} updates "
            f"skipped, by origin {counts}, growth {found['figure'] / 2**20:+.1f} MiB, "
            f"{found['error']:.2%} of the variance left"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["peak", "capture", "growth", "soak"])
    parser.add_argument("--steps", type=int, help="by default 100,000, and 20,000 for the soak")
    parser.add_argument("--layers", type=int, default=24, help="24 make 100.7M parameters")
    options = parser.parse_args()
    parts = {
        "peak": lambda folder: peak(folder, options.layers),
        "capture": lambda folder: capture(folder, options.layers),
        "growth": lambda folder: growth(folder, options.steps or 100_000),
        "soak": lambda folder: soak(folder, options.steps or 20_000),
    }
    for part in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[part](Path(folder))


if __name__ == "__main__":
    main()
