"""Time whole training steps under each tool, as ratios to plain `python`.

Each tool has a process of its own, started as a user would start it. They take short turns in a
shuffled order, so that whatever else slows the machine falls on all of them alike.
"""

from __future__ import annotations

import argparse
import random
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

TRAINEE = str(Path(__file__).with_name("trainee.py"))
DEBUGGERS = ("anomaly", "recipe", "DebugUnderflowOverflow")
COMMANDS = ("run", "watch")
TOOLS = ("plain again", *DEBUGGERS, *COMMANDS)  # The first shows the noise.
PLACED = ("run --device", "watch --device")  # On a script that is on that device already.
ON_THE_CPU = ("transformer", "conv", "mlp", "deep_mlp", "buffer", "buffer_10x")
TURN_SECONDS = 0.1
WARM_UP_STEPS = 5


class Trainee:
    def __init__(self, tool: str, workload: str, device: str) -> None:
        command = [*tool.split(), device] if tool in PLACED else [tool]
        start = ["-m", "nandiag", *command, TRAINEE, "--"] if command[0] in COMMANDS else [TRAINEE]
        words = [sys.executable, *start, workload, device, *([tool] if tool in DEBUGGERS else [])]
        self._process = subprocess.Popen(
            words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1
        )

    def answer(self) -> str:
        return self._process.stdout.readline().strip()

    def seconds_per_step(self, steps: int) -> float:
        print(steps, file=self._process.stdin)
        return float(self.answer())

    def counts(self) -> list[int]:
        print("count", file=self._process.stdin)
        return list(map(int, self.answer().split()))

    def finish(self) -> None:
        """nandiag exits with 0 only if it saw the steps, and found them clean."""
        rest, _ = self._process.communicate()
        if self._process.returncode:
            raise SystemExit(f"{self._process.args} failed:\n{rest}")


class Launch(NamedTuple):
    setting: str  # What the processes ran on.
    times: dict[str, list[float]]  # Each tool's seconds per step, in every turn.
    counts: dict[str, list[int]]  # The launches, copies and waits that each command adds to a step.


def launch(
    tools: list[str], workload: str, device: str, turns: int, order: random.Random, count: bool
) -> Launch:
    trainees = {tool: Trainee(tool, workload, device) for tool in ["plain", *tools]}
    (setting,) = {trainee.answer() for trainee in trainees.values()}
    for trainee in trainees.values():
        trainee.seconds_per_step(WARM_UP_STEPS)
    steps = max(1, round(TURN_SECONDS / trainees["plain"].seconds_per_step(WARM_UP_STEPS)))
    times: dict[str, list[float]] = {tool: [] for tool in trainees}
    for _ in range(turns):
        for tool in order.sample(list(trainees), len(trainees)):
            times[tool].append(trainees[tool].seconds_per_step(steps))
    counts = {}
    if count:
        plain = trainees["plain"].counts()
        for tool in (tool for tool in COMMANDS if tool in trainees):
            counts[tool] = [own - usual for own, usual in zip(trainees[tool].counts(), plain)]
    for trainee in trainees.values():
        trainee.finish()
    return Launch(setting, times, counts)


def cell(tool: str, launches: list[dict[str, list[float]]]) -> str:
    """The median over all turns, then the lowest and highest of the launches' own medians."""
    ratios = [[own / plain for own, plain in zip(t[tool], t["plain"])] for t in launches]
    medians = list(map(statistics.median, ratios))
    spread = f" ({min(medians):.2f}–{max(medians):.2f})" if len(medians) > 1 else ""
    return f"{statistics.median(ratio for own in ratios for ratio in own):.2f}×{spread}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--workloads", nargs="+", help="names from workloads.py or jobs.py")
    parser.add_argument("--tools", nargs="+", choices=TOOLS + PLACED, default=list(TOOLS))
    parser.add_argument("--launches", type=int, default=3, help="each lays out memory anew")
    parser.add_argument("--turns", type=int, default=20, help="per launch")
    parser.add_argument("--counts", action="store_true", help="also count launches and waits")
    options = parser.parse_args()
    usual = ON_THE_CPU if options.device == "cpu" else ["gpt2"]
    order, columns = random.Random(0), ["workload", "plain", *options.tools]
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    counted = []
    for workload in options.workloads or usual:
        launches = []
        for _ in range(options.launches):
            setting, times, counts = launch(
                options.tools, workload, options.device, options.turns, order, options.counts
            )
            launches.append(times)
        counted += [[workload, tool, *map(str, numbers)] for tool, numbers in counts.items()]
        plain = statistics.median(seconds for times in launches for seconds in times["plain"])
        cells = " | ".join(cell(tool, launches) for tool in options.tools)
        print(f"| {workload} | {plain * 1e3:.3g} ms | {cells} |", flush=True)
    if counted:
        print("\n| added to a step of | by | launches | copies | waits |\n|---|---|---|---|---|")
        print(*(f"| {' | '.join(row)} |" for row in counted), sep="\n")
    print(f"\n{setting}")


if __name__ == "__main__":
    main()
