"""Trains a pendulum policy with TorchRL's PPO loss. With --fault, a rollout's last minibatch
has one frame, so the standard deviation by which its advantage is normalised is NaN."""

import sys

import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import CatTensors, PendulumEnv, TransformedEnv, UnsqueezeTransform
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

FRAMES = 33 if "--fault" in sys.argv else 32
torch.manual_seed(0)


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = MLP(2, 1, num_cells=[16])
        self.noise = nn.Parameter(torch.tensor([-2.3]))

    def forward(self, observation):
        loc = self.body(observation)
        return loc, self.noise.exp().expand_as(loc)


env = TransformedEnv(PendulumEnv(seed=0))
env.append_transform(UnsqueezeTransform(dim=-1, in_keys=["th", "thdot"], out_keys=["a", "b"]))
env.append_transform(CatTensors(["a", "b"], "observation"))
policy = TensorDictModule(Policy(), ["observation"], ["loc", "scale"])
actor = ProbabilisticActor(
    policy, ["loc", "scale"], distribution_class=TanhNormal, return_log_prob=True
)
critic = ValueOperator(MLP(2, 1, num_cells=[16]))
advantage = GAE(gamma=0.9, lmbda=0.9, value_network=critic)
model = ClipPPOLoss(actor, critic, entropy_bonus=False)
optimizer = torch.optim.Adam(model.parameters(), lr=0.003)

collector = Collector(env, actor, frames_per_batch=FRAMES, total_frames=3 * FRAMES)
for rollout in collector:
    with torch.no_grad():
        advantage(rollout)
    for minibatch in rollout.split(8):
        gain = minibatch["advantage"]
        minibatch["advantage"] = (gain - gain.mean()) / (gain.std() + 1e-8)
        losses = model(minibatch)
        optimizer.zero_grad()
        (losses["loss_objective"] + losses["loss_critic"]).backward()
        optimizer.step()
collector.shutdown()

print("RESULT", repr(sum(p.double().sum().item() for p in model.parameters())))
