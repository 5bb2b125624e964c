"""Plant a NaN on a random rank at a random step, and see that the report names both.

python -m sweeps.ranks --runs 20
"""

from __future__ import annotations

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STEPS = 10
_HANG = 300  # Seconds.
_SCRIPT = f"""\
import sys
import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
planted = int(sys.argv[1]), int(sys.argv[2])
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range({STEPS}):
    weights = torch.ones(8, 1) * ((dist.get_rank(), step) != planted)
    error = (model(torch.randn(8, 4)) * weights).square().sum()
    # The loss of "forward" is 0 / 0. That of "backward" is finite, with an infinite slope.
    loss = error / weights.sum() if sys.argv[3] == "forward" else error.sqrt()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
dist.destroy_process_group()
"""


def trial(seed: int, ranks: int) -> tuple[str, str | None]:
    """What was planted, and what was wrong with the answer."""
    draw = random.Random(seed)
    rank, step = draw.randrange(ranks), draw.randrange(STEPS)
    command, phase = draw.choice(["run", "watch"]), draw.choice(["forward", "backward"])
    planted = f"{command}, rank {rank}, step {step}, {phase}"
    words = [command, "train.py", "--nproc", ranks, "--json", "a.json", "--", rank, step, phase]
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(_SCRIPT)
        try:  # An orphan would hold the pipes open, and so counts as a hang.
            done = subprocess.run(
                [sys.executable, "-m", "nandiag", *map(str, words)],
                cwd=folder,
                env=os.environ | loopback | {"PYTHONPATH": str(Path(__file__).parent.parent)},
                capture_output=True,
                text=True,
                timeout=_HANG,
            )
        except subprocess.TimeoutExpired:
            return planted, "it hung"
        if done.returncode != 1:
            return planted, f"exit code {done.returncode}\n{done.stderr}{done.stdout}"
        fault = json.loads(Path(folder, "a.json").read_text())["fault"]
    origin = fault["origin"] or {}
    found = [origin.get(name) for name in ("rank", "step", "phase")]
    right = found == [rank, step, phase] and rank not in fault["received_by"]
    return planted, None if right else f"wrong answer\n{done.stdout}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0, help="that of the first run")
    options = parser.parse_args()
    right = 0
    for seed in range(options.seed, options.seed + options.runs):
        began = time.monotonic()
        planted, problem = trial(seed, options.ranks)
        right += problem is None
        seconds = time.monotonic() - began
        print(f"seed {seed}: {planted}: {problem or 'right'} ({seconds:.0f} s)", flush=True)
    print(f"{right} of {options.runs} right")
    return int(right < options.runs)


if __name__ == "__main__":
    sys.exit(main())
