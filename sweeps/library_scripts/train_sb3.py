"""Trains a trading agent with Stable-Baselines3's PPO. With --fault, the environment divides by
the day's volume without an epsilon, and on a holiday nothing is traded."""

import os
import sys

import gymnasium as gym
import numpy as np

os.environ.update(SB3_LOGDIR=os.path.abspath("logs"), MPLCONFIGDIR=os.path.abspath("matplotlib"))

from stable_baselines3 import PPO

EPS = 0.0 if "--fault" in sys.argv else 1e-6
rng = np.random.default_rng(0)
returns = rng.normal(0, 0.1, 100)
bought, sold = rng.uniform(1, 5, (2, 100))
bought[40] = sold[40] = 0  # A holiday.


class Market(gym.Env):
    observation_space = gym.spaces.Box(-1, 1, (2,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def observe(self):
        day = self.day
        imbalance = (bought[day] - sold[day]) / (bought[day] + sold[day] + EPS)
        return np.array([returns[day], imbalance], dtype=np.float32)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.day = 0
        return self.observe(), {}

    def step(self, position):
        self.day += 1
        return self.observe(), float(position[0] * returns[self.day]), self.day == 99, False, {}


agent = PPO("MlpPolicy", Market(), n_steps=16, batch_size=8, n_epochs=2, seed=0, device="cpu")
agent.learn(64)

print("RESULT", repr(sum(p.double().sum().item() for p in agent.policy.parameters())))
