"""Trains an embedding with the triplet loss of PyTorch Metric Learning. With --fault, the script
averages the violating triplets itself, and in time a batch has none."""

import sys

import torch
from pytorch_metric_learning import losses, reducers
from torch import nn

FAULT = "--fault" in sys.argv
torch.manual_seed(0)

labels = torch.arange(12) % 3
centres = torch.randn(3, 8)
batches = centres[labels] + 0.7 * torch.randn(20, 12, 8)

model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
triplet_loss = losses.TripletMarginLoss(margin=0.2, reducer=reducers.DoNothingReducer())

for batch in batches:
    violations = triplet_loss(model(batch), labels)["loss"]["losses"]
    active = violations[violations > 0]
    loss = active.mean() if FAULT else active.sum() / max(len(active), 1)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("RESULT", repr(sum(p.double().sum().item() for p in model.parameters())))
