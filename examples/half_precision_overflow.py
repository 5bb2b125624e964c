"""Under float16 autocast, attention scores overflow before they are scaled down."""

import torch
import torch.nn.functional as F
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        scores = q @ k.mT / q.size(-1) ** 0.5
        return (scores.softmax(dim=-1) @ v).mean(dim=1)


readings = torch.randn(20, 8, 12, 64)
readings[9, 3] *= 300  # One sensor reports in other units.
labels = torch.randint(3, (20, 8))

model = nn.Sequential(Attention(64), nn.LayerNorm(64), nn.Linear(64, 3)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
scaler = torch.amp.GradScaler(device, init_scale=1024.0)
for step, (x, y) in enumerate(zip(readings, labels)):
    with torch.autocast(device, dtype=torch.float16):
        loss = F.cross_entropy(model(x.to(device)), y.to(device))
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    print(f"step {step} loss {loss.item():.4f}")
