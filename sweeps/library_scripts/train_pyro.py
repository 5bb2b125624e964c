"""Fits a Bayesian regression with Pyro's SVI, masking out a missing reading. With --fault, the
reading is masked but not filled in, so the loss is finite and its gradient is not."""

import sys

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal

FAULT = "--fault" in sys.argv
pyro.set_rng_seed(0)
pyro.enable_validation(False)

features = np.random.randn(160, 3).astype("float32")
readings = (features @ [1.0, -2.0, 0.5] + 0.1 * np.random.randn(160)).tolist()
readings[101] = None  # The sensor did not answer.
readings = np.array(readings, dtype="float32")
present = np.isfinite(readings)
if not FAULT:
    readings = np.nan_to_num(readings)


def regression(x, y, mask):
    weight = pyro.sample("weight", dist.Normal(torch.zeros(3), 1.0).to_event(1))
    noise = pyro.sample("noise", dist.LogNormal(0.0, 1.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("reading", dist.Normal(x @ weight, noise).mask(mask), obs=y)


guide = AutoNormal(regression)
svi = SVI(regression, guide, pyro.optim.Adam({"lr": 0.05}), Trace_ELBO())
for start in range(0, 160, 16):
    batch = [torch.tensor(a[start : start + 16]) for a in (features, readings, present)]
    print(f"loss {svi.step(*batch):.2f}")

print("RESULT", repr(sum(p.double().sum().item() for p in guide.parameters())))
