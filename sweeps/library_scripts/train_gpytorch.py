"""Fits an exact Gaussian process with GPyTorch on inputs warped by log(x + shift). With --fault,
the learned shift is not kept positive, and the Cholesky factorisation dies of a NaN."""

import sys

import gpytorch
import torch
from torch import nn

FAULT = "--fault" in sys.argv
torch.manual_seed(0)


class LogWarp(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.tensor(0.55))

    def forward(self, x):
        shift = self.shift if FAULT else nn.functional.softplus(self.shift)
        return torch.log(x + shift)


class WarpedGP(gpytorch.models.ExactGP):
    def __init__(self, x, y):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.warp = LogWarp()
        self.mean = gpytorch.means.ConstantMean()
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())

    def forward(self, x):
        x = self.warp(x)
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


doses = torch.logspace(-2, 0, 40)
responses = torch.sin(1.5 * doses.log()) + 0.05 * torch.randn(40)

model = WarpedGP(doses, responses)
evidence = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
for _ in range(15):
    optimizer.zero_grad()
    loss = -evidence(model(doses), responses)
    loss.backward()
    optimizer.step()

print("RESULT", repr(sum(p.double().sum().item() for p in model.parameters())))
