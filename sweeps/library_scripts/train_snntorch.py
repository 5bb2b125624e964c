"""Trains a spiking classifier with snnTorch, with a penalty on the square root of each sample's
spike count. With --fault, the penalty has no epsilon, and a faint sample causes no spike."""

import sys

import snntorch
import torch
from snntorch import functional, surrogate
from torch import nn

EPS = 0.0 if "--fault" in sys.argv else 1e-3
torch.manual_seed(0)


class SpikingNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.synapses = nn.Linear(8, 24, bias=False)
        self.neurons = snntorch.Leaky(beta=0.8, spike_grad=surrogate.fast_sigmoid())
        self.readout = nn.Linear(24, 3)

    def forward(self, x):
        current, membrane, spikes = self.synapses(x), self.neurons.reset_mem(), []
        for _ in range(6):
            spike, membrane = self.neurons(current, membrane)
            spikes.append(spike)
        spikes = torch.stack(spikes)
        return self.readout(spikes), spikes.sum(dim=(0, 2))


recordings = torch.randn(10, 8, 8)
recordings[6, 2] *= 0.01  # The microphone was far away.

model = SpikingNet()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
criterion = functional.ce_rate_loss()
for x in recordings:
    scores, counts = model(x)
    penalty = ((counts + EPS) ** 0.5).mean()
    loss = criterion(scores, x[:, :3].argmax(dim=1)) + 0.01 * penalty
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("RESULT", repr(sum(p.double().sum().item() for p in model.parameters())))
