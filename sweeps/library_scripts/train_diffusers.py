"""Trains a small diffusers UNet to predict velocity, with min-SNR weights and a terminal SNR of
zero. With --fault, the weights use the formula for noise prediction, which divides by the SNR."""

import os
import sys

import torch

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_HOME=os.path.abspath("hf"))

from diffusers import DDPMScheduler, UNet2DModel
from diffusers.training_utils import compute_snr

FAULT = "--fault" in sys.argv
torch.manual_seed(0)

model = UNet2DModel(
    sample_size=8,
    block_out_channels=(8, 16),
    down_block_types=("DownBlock2D", "AttnDownBlock2D"),
    up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    layers_per_block=1,
    norm_num_groups=4,
)
scheduler = DDPMScheduler(25, prediction_type="v_prediction", rescale_betas_zero_snr=True)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

for images in torch.rand(10, 4, 3, 8, 8) * 2 - 1:
    noise = torch.randn_like(images)
    timesteps = torch.randint(scheduler.config.num_train_timesteps, (len(images),))
    predicted = model(scheduler.add_noise(images, noise, timesteps), timesteps).sample
    errors = (predicted - scheduler.get_velocity(images, noise, timesteps)).square()
    snr = compute_snr(scheduler, timesteps)
    weights = snr.clamp(max=5.0) / (snr if FAULT else snr + 1)
    loss = (errors.mean(dim=(1, 2, 3)) * weights).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("RESULT", repr(sum(p.double().sum().item() for p in model.parameters())))
