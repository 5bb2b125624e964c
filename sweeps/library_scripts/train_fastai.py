"""Trains a regressor with a fastai Learner and plain SGD. With --fault, the learning rate is too
high for the unscaled features, and the run diverges."""

import os
import sys

import torch
from torch import nn

os.environ["MPLCONFIGDIR"] = os.path.abspath("matplotlib")

from fastai.data.core import DataLoaders
from fastai.learner import Learner
from fastai.losses import MSELossFlat
from fastai.optimizer import SGD
from fastai.torch_core import set_seed

LR = 0.05 if "--fault" in sys.argv else 1e-4
set_seed(0)

x = torch.rand(112, 5) * 20
y = x @ torch.randn(5, 1)
rows = list(zip(x, y))
loaders = DataLoaders.from_dsets(rows[:96], rows[96:], bs=8, num_workers=0, device="cpu")

model = nn.Sequential(nn.Linear(5, 16), nn.LeakyReLU(0.2), nn.Linear(16, 1))
learner = Learner(loaders, model, loss_func=MSELossFlat(), opt_func=SGD)
learner.fit(1, lr=LR)

print("RESULT", repr(sum(p.double().sum().item() for p in model.parameters())))
