"""Fits the outflow of a draining tank with torchdiffeq's adaptive solver. With --fault, the level
is not clamped under its square root, and the step-size assert fails once it goes below 0."""

import sys

import torch
from torch import nn
from torchdiffeq import odeint

FAULT = "--fault" in sys.argv
torch.manual_seed(0)


class Tank(nn.Module):
    def __init__(self):
        super().__init__()
        self.outlet = nn.Parameter(torch.tensor(0.05))

    def forward(self, t, level):
        if not FAULT:
            level = level.clamp(min=1e-4)
        return -self.outlet * torch.sqrt(level)


times = torch.linspace(0, 2, 9)
start = torch.tensor([1.0, 1.5, 2.0])
measured = (start.sqrt() - 0.6 * times[:, None]).clamp(min=0).square()

model = Tank()
optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
for _ in range(15):
    optimizer.zero_grad()
    levels = odeint(model, start, times, rtol=1e-4, atol=1e-5)
    loss = nn.functional.mse_loss(levels, measured)
    loss.backward()
    optimizer.step()

print("RESULT", repr(sum(p.double().sum().item() for p in model.parameters())))
