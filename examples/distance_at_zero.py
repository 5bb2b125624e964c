"""The loss stays finite, yet the weights turn to NaN: one pair of inputs is identical."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


class Distance(nn.Module):
    def forward(self, a, b):
        squared = (a - b).square().sum(dim=1)
        return squared.sqrt()


class Siamese(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 8))
        self.distance = Distance()

    def forward(self, left, right):
        return self.distance(self.encoder(left), self.encoder(right))


left = torch.randn(512, 16)
right = left + 0.5 * torch.randn(512, 16)
right[203] = left[203]  # The same photo, uploaded twice.

model = Siamese().to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for step, (a, b) in enumerate(DataLoader(TensorDataset(left, right), batch_size=16)):
    loss = model(a.to(device), b.to(device)).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 4 == 0:
        print(f"step {step} loss {loss.item():.4f}")
