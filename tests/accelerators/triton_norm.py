"""Divide rows by their length in a Triton kernel, with no epsilon."""

import torch
import triton
import triton.language as tl


@triton.jit
def divide_rows(source, target, WIDTH: tl.constexpr):
    places = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    row = tl.load(source + places)
    tl.store(target + places, row / tl.sqrt(tl.sum(row * row)))


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        out = torch.empty_like(x)
        divide_rows[(x.numel() // 64,)](x, out, 64)
        return out

    @staticmethod
    def backward(ctx, gradient):
        return gradient
