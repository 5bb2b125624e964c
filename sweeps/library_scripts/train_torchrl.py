"""Trains a pendulum policy with TorchRL's PPO loss. With --fault, the policy learns its noise
scale directly instead of its logarithm, and the scale goes negative."""

import sys

import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import CatTensors, PendulumEnv, TransformedEnv, UnsqueezeTransform
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

FAULT = "--fault" in sys.argv
torch.manual_seed(0)


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = MLP(2, 1, num_cells=[16])
        self.noise = nn.Parameter(torch.tensor([0.05 if FAULT else -2.3]))

    def forward(self, observation):
        loc = self.body(observation)
        scale = self.noise if FAULT else self.noise.exp()
        return loc, scale.expand_as(loc)


env = TransformedEnv(PendulumEnv(seed=0))
env.append_transform(UnsqueezeTransform(dim=-1, in_keys=["th", "thdot"], out_keys=["a", "b"]))
env.append_transform(CatTensors(["a", "b"], "observation"))
policy = TensorDictModule(Policy(), ["observation"], ["loc", "scale"])
actor = ProbabilisticActor(
    policy, ["loc", "scale"], distribution_class=TanhNormal, return_log_prob=True
)
critic = ValueOperator(MLP(2, 1, num_cells=[16]))
advantage = GAE(gamma=0.9, lmbda=0.9, value_network=critic, average_gae=True)
model = ClipPPOLoss(actor, critic, entropy_bonus=False)
optimizer = torch.optim.Adam(model.parameters(), lr=0.03)

collector = Collector(env, actor, frames_per_batch=16, total_frames=16 * 12)
for rollout in collector:
    with torch.no_grad():
        advantage(rollout)
    losses = model(rollout)
    optimizer.zero_grad()
    (losses["loss_objective"] + losses["loss_critic"]).backward()
    optimizer.step()
collector.shutdown()

print("RESULT", repr(sum(p.double().sum().item() for p in model.parameters())))
