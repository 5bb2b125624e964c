"""Fits a Zuko flow to the logarithm of household incomes. With --fault, the dataset hands out
float16 rows, which cannot hold the largest income."""

import sys

import torch
import zuko
from torch.utils.data import DataLoader, Dataset

DTYPE = torch.float16 if "--fault" in sys.argv else torch.float32
torch.manual_seed(0)


class Incomes(Dataset):
    def __init__(self):
        self.rows = (9 + 0.4 * torch.randn(160, 2, dtype=torch.float64)).exp()
        self.rows[117, 0] = 92_000

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index].to(DTYPE)
        return row.log() - 9


model = zuko.flows.MAF(features=2, transforms=2, hidden_features=(16, 16))
optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
for rows in DataLoader(Incomes(), batch_size=16):
    loss = -model().log_prob(rows.float()).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("RESULT", repr(sum(p.double().sum().item() for p in model.parameters())))
