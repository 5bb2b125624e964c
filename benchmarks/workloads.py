"""The models that the benchmarks train. All use AdamW."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn


@dataclass
class Workload:
    model: nn.Module
    step: Callable[[], object]


def _training(
    model: nn.Module, x: torch.Tensor, y: torch.Tensor, device: str, fused: bool | None = None
) -> Workload:
    model, x, y = model.to(device), x.to(device), y.to(device)
    tokens = y.dim() == 2
    y = y.flatten()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=fused)

    def step() -> None:
        logits = model(x)
        loss = F.cross_entropy(logits.flatten(0, 1).float() if tokens else logits, y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return Workload(model, step)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attend = functools.partial(F.scaled_dot_product_attention, is_causal=True)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(self.attend(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


def _language_model(words: int, width: int, heads: int, blocks: int) -> nn.Module:
    layers = (Block(width, heads) for _ in range(blocks))
    return nn.Sequential(
        nn.Embedding(words, width), *layers, nn.LayerNorm(width), nn.Linear(width, words)
    )


def transformer(device: str) -> Workload:
    tokens = torch.randint(1000, (8, 128))
    return _training(_language_model(1000, 256, 4, 4), tokens, tokens.roll(-1, 1), device)


def gpt2(device: str) -> Workload:
    """GPT-2-small's shape, in bfloat16. Meant for a GPU."""
    tokens = torch.randint(50257, (8, 1024))
    model = _language_model(50257, 768, 12, 12).bfloat16()
    return _training(model, tokens, tokens.roll(-1, 1), device)


def tiny_gpt2(device: str, blocks: int = 12) -> Workload:
    """GPT-2-small's sequence of ops on tiny tensors: bound by the host, as a GPU's step can be."""
    tokens = torch.randint(100, (1, 4))
    model = _language_model(100, 24, 12, blocks)
    return _training(model, tokens, tokens.roll(-1, 1), device, fused=True)


def conv(device: str) -> Workload:
    layers: list[nn.Module] = []
    channels = [3, 32, 32, 64, 64, 128, 128]
    for index, (into, out) in enumerate(zip(channels, channels[1:])):  # noqa: RUF007
        layers += [nn.Conv2d(into, out, 3, padding=1), nn.BatchNorm2d(out), nn.ReLU()]
        layers += [nn.MaxPool2d(2)] if index % 2 else []
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))
    return _training(model, torch.randn(32, 3, 32, 32), torch.randint(10, (32,)), device)


def mlp(device: str, hidden_layers: int = 2) -> Workload:
    hidden = [m for _ in range(hidden_layers - 1) for m in (nn.Linear(128, 128), nn.ReLU())]
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), *hidden, nn.Linear(128, 10))
    return _training(model, torch.randn(64, 64), torch.randint(10, (64,)), device)


def deep_mlp(device: str) -> Workload:
    """Ten times the MLP's layers, to show that the cost per op stays the same."""
    return mlp(device, 29)


def buffer(device: str, rows: int = 100_000) -> Workload:
    """The MLP on a replay buffer: each step writes one row, and trains on 64 random ones."""
    model = mlp(device).model
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    data, labels = torch.randn(rows, 64, device=device), torch.randint(10, (64,), device=device)
    places = itertools.cycle(range(rows))

    def step() -> None:
        data[next(places)] = torch.randn(64, device=device)
        loss = F.cross_entropy(model(data[torch.randint(rows, (64,), device=device)]), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return Workload(model, step)


def buffer_10x(device: str) -> Workload:
    """Ten times the data, to show that the cost of a step stays the same."""
    return buffer(device, 1_000_000)


WORKLOADS = {
    make.__name__: make
    for make in (transformer, conv, mlp, deep_mlp, buffer, buffer_10x, tiny_gpt2, gpt2)
}
