"""One price has a misplaced decimal point. Its batch ruins the weights for a later one."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
features = torch.randn(1600, 6)
prices = 3 + features[:, :1] + 0.5 * features[:, 1:2].abs()
prices[700] *= 100_000
loader = DataLoader(TensorDataset(features, prices), batch_size=32)

model = nn.Sequential(nn.Linear(6, 32), nn.LeakyReLU(0.2), nn.Linear(32, 1)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.003, momentum=0.9)

for x, price in loader:
    loss = F.mse_loss(model(x.to(device)), price.to(device))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
