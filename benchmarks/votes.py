"""What one vote costs each rank, for several numbers of ranks. Each rank is a process.

python benchmarks/votes.py --ranks 2 4 8 16 1024
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import statistics
import tempfile
import time
from pathlib import Path

from nandiag.job.channel import Channel

WORDS = frozenset(["optimizers 1"])


def run_rank(rank: int, size: int, votes: int, folder: Path, barrier) -> None:
    def address_of(other: int):
        return tuple(json.loads((folder / f"{other}.address").read_text()))

    channel = Channel(rank, "127.0.0.1", address_of, dict)
    address = ["127.0.0.1", channel.port, channel.password]
    (folder / f"{rank}.address").write_text(json.dumps(address))
    barrier.wait()
    channel.vote("all", range(size), WORDS, 600)  # This one makes the connections.
    cpu, wall = time.process_time(), time.perf_counter()
    for _ in range(votes):
        assert channel.vote("all", range(size), WORDS, 600) == WORDS
    spent = time.process_time() - cpu, time.perf_counter() - wall
    (folder / f"{rank}.times").write_text(json.dumps([1e3 * own / votes for own in spent]))
    barrier.wait()


def measure(size: int, votes: int) -> str:
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as name:
        given = size, votes, Path(name), context.Barrier(size)
        ranks = [context.Process(target=run_rank, args=(rank, *given)) for rank in range(size)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
        cpu, wall = zip(*(json.loads(path.read_text()) for path in Path(name).glob("*.times")))
    return f"| {size} | {statistics.mean(cpu):.2f} ms | {max(cpu):.2f} ms | {max(wall):.2f} ms |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8, 16])
    parser.add_argument("--votes", type=int, default=1000)
    options = parser.parse_args()
    print("| Ranks | CPU time, mean | CPU time, busiest rank | Wall time |\n|---|---|---|---|")
    for size in options.ranks:
        print(measure(size, options.votes), flush=True)


if __name__ == "__main__":
    main()
