"""Written for CUDA alone. `nandiag run --device cpu` finds its float16 overflow without a GPU."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
torch.cuda.set_device(0)


class Interactions(nn.Module):
    def forward(self, x):
        return torch.cat([x, x * x.roll(1, dims=1)], dim=1)


counts = torch.rand(20, 16, 8) * 10
counts[6, 2] *= 200  # A bot, with thousands of clicks.
clicked = torch.randint(2, (20, 16))

model = nn.Sequential(nn.Linear(8, 8), Interactions(), nn.LayerNorm(16), nn.Linear(16, 2)).cuda()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
scaler = torch.amp.GradScaler("cuda", init_scale=1024.0)
for step, (x, y) in enumerate(zip(counts, clicked)):
    with torch.autocast("cuda", dtype=torch.float16):
        loss = F.cross_entropy(model(x.pin_memory().cuda(non_blocking=True)), y.to("cuda"))
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    torch.cuda.synchronize()
    print(f"step {step} loss {loss.item():.4f}")
