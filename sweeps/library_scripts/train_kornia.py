"""Trains a deblurring network with Kornia's SSIM and Sobel edge losses. With --fault, the Sobel
magnitude has no epsilon, and one picture has a flat black border."""

import sys

import kornia
import torch
from torch import nn

EPS = 0.0 if "--fault" in sys.argv else 1e-6
torch.manual_seed(0)

pictures = torch.rand(8, 2, 1, 24, 24)
pictures[3, 1, :, :8] = 0  # A letterboxed frame.

model = nn.Sequential(
    nn.Conv2d(1, 8, 3, padding=1, bias=False),
    nn.GELU(),
    nn.Conv2d(8, 1, 3, padding=1, bias=False),
)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

for sharp in pictures:
    blurred = kornia.filters.gaussian_blur2d(sharp, (3, 3), (1.0, 1.0))
    restored = blurred + model(blurred)
    edges = kornia.filters.sobel(restored, eps=EPS)
    edge_loss = nn.functional.l1_loss(edges, kornia.filters.sobel(sharp))
    loss = kornia.losses.ssim_loss(restored, sharp, 5) + edge_loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("RESULT", repr(sum(p.double().sum().item() for p in model.parameters())))
