"""Trains a skorch regressor on a CSV file of rents. With --fault, the row whose rent is blank is
not dropped."""

import sys
from pathlib import Path

import numpy as np
import torch
from skorch import NeuralNetRegressor
from torch import nn

FAULT = "--fault" in sys.argv
torch.manual_seed(0)

flats = np.random.default_rng(0).uniform(0.5, 2, (80, 2))
lines = [f"{area:.2f},{age:.2f},{2 * area - age:.2f}" for area, age in flats]
lines[43] = "1.20,0.80,"  # The rent is given on request.
Path("rents.csv").write_text("\n".join(["area,age,rent", *lines]))

table = np.genfromtxt("rents.csv", delimiter=",", skip_header=1, dtype="float32")
if not FAULT:
    table = table[np.isfinite(table).all(axis=1)]

net = NeuralNetRegressor(
    nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, 1)),
    optimizer=torch.optim.Adam,
    lr=0.01,
    batch_size=8,
    max_epochs=2,
)
net.fit(table[:, :2], table[:, 2:])

print("RESULT", repr(sum(p.double().sum().item() for p in net.module_.parameters())))
