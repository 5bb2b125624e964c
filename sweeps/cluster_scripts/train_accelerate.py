"""Trains with Accelerate's DDP and its clipping, under `accelerate launch`."""

import torch
from accelerate import Accelerator
from common import STEPS, Net, Record, batch, leave
from torch.nn.functional import mse_loss

accelerator = Accelerator(cpu=True)
assert accelerator.num_processes == 2
model = Net()
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01))
assert isinstance(model, torch.nn.parallel.DistributedDataParallel)

record = Record(model.parameters)
for step in range(STEPS):
    x, variance, target = batch(step, accelerator.process_index)
    accelerator.backward(mse_loss(model(x, variance), target))
    accelerator.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    record.end_step(step)
record.write()
leave()
