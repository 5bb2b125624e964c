"""The op that overflows is only the victim: the run has been diverging from the start."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.1)
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
features = 10 * torch.randn(256, 8).to(device)  # Nobody standardised them.
targets = features[:, :2].sum(dim=1, keepdim=True)

model = nn.Sequential(nn.Linear(8, 1)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=args.lr)
for step in range(40):
    loss = F.mse_loss(model(features), targets)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.4g}")
