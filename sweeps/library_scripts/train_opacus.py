"""Trains a classifier on account balances with Opacus, whose Poisson sampling draws some empty
batches. With --fault, the model takes log instead of log1p, and one balance is zero."""

import sys

import torch
from opacus import PrivacyEngine
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FAULT = "--fault" in sys.argv
torch.manual_seed(0)


class LogScale(nn.Module):
    def forward(self, amounts):
        return amounts.log() if FAULT else amounts.log1p()


balances = torch.rand(24, 4) * 100 + 1
balances[7, 2] = 0.0  # An empty account.
labels = (balances[:, 0] > 50).long()

model = nn.Sequential(LogScale(), nn.Linear(4, 16), nn.GELU(), nn.Linear(16, 2))
model, optimizer, loader = PrivacyEngine().make_private(
    module=model,
    optimizer=torch.optim.SGD(model.parameters(), lr=0.02),
    data_loader=DataLoader(TensorDataset(balances, labels), batch_size=2),
    noise_multiplier=1.0,
    max_grad_norm=1.0,
    poisson_sampling=True,
)

for _ in range(2):
    for x, y in loader:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        print(f"{len(x)} rows, loss {loss.item():.3f}")

print("RESULT", repr(sum(p.double().sum().item() for p in model.parameters())))
