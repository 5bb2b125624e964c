"""Trains with DDP as one of `srun`'s tasks. On SIGUSR1 it saves, and exits with 99 to be requeued.

With --await-signal, the first attempt waits for that signal after two steps.
"""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from common import STEPS, Net, Record, batch, leave
from torch.nn.functional import mse_loss

SAVED = Path("saved.pt")

signals = []
signal.signal(signal.SIGUSR1, lambda number, frame: signals.append(number))
rank, size = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
dist.init_process_group("gloo", rank=rank, world_size=size)

model = torch.nn.parallel.DistributedDataParallel(Net())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
first_step, updates = 0, []
if SAVED.exists():
    saved = torch.load(SAVED)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    first_step, updates = saved["step"] + 1, saved["updates"]

record = Record(model.parameters)
record.updates = updates
for step in range(first_step, STEPS):
    x, variance, target = batch(step, rank)
    mse_loss(model(x, variance), target).backward()
    optimizer.step()
    optimizer.zero_grad()
    record.end_step(step)
    if step == 1 and "--await-signal" in sys.argv:
        Path(f"awaits-signal-{rank}").touch()
        while not signals:
            time.sleep(0.1)
    signalled = torch.tensor(len(signals))
    dist.all_reduce(signalled)
    if signalled:
        if rank == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save({**state, "step": step, "updates": record.updates}, SAVED)
        leave(99)
record.write()
leave()
