"""One record of the dataset has an empty field, which arrives as NaN."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


class Patients(Dataset):
    def __init__(self):
        self.records = torch.randn(200, 6).tolist()
        self.records[137][4] = float("nan")  # No blood pressure was taken.

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        record = self.records[index]
        return {"vitals": torch.tensor(record), "outcome": int(record[0] > 0)}


model = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 2)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
for step, batch in enumerate(DataLoader(Patients(), batch_size=10)):
    loss = F.cross_entropy(model(batch["vitals"].to(device)), batch["outcome"].to(device))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.4f}")
