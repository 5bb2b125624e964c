"""Trains a classifier with Ignite, pulling its scores towards the class means of the batch before.
With --fault, a class that a batch lacks gets a mean of 0/0, which the next step uses."""

import sys

import torch
from ignite.engine import create_supervised_trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FAULT = "--fault" in sys.argv
torch.manual_seed(0)


class CentreLoss(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.centres = torch.zeros(classes, classes)

    def forward(self, scores, labels):
        pull = (scores - self.centres[labels]).square().mean()
        members = nn.functional.one_hot(labels, len(self.centres)).float().T
        counts = members.sum(dim=1, keepdim=True)
        if not FAULT:
            counts = counts.clamp(min=1)
        self.centres = members @ scores.detach() / counts
        return nn.functional.cross_entropy(scores, labels) + 0.1 * pull


labels = torch.arange(80) % 3
labels[32:40] %= 2  # The third class is absent for a while.
features = torch.randn(80, 6) + labels[:, None]

model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
trainer = create_supervised_trainer(model, optimizer, CentreLoss(3))
trainer.run(DataLoader(TensorDataset(features, labels), batch_size=8), max_epochs=1)

print("RESULT", repr(sum(p.double().sum().item() for p in model.parameters())))
