"""Fine-tunes a pruned timm ResNet from weights that were rounded to 8 bits in NumPy. With --fault,
the rounding divides a pruned filter by its scale of zero, so the loaded weights hold NaN."""

import os
import sys

import numpy as np
import torch

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_HOME=os.path.abspath("hf"))

import timm
from timm.loss import LabelSmoothingCrossEntropy
from timm.optim import create_optimizer_v2

SMALLEST_SCALE = 0.0 if "--fault" in sys.argv else 1e-8
torch.manual_seed(0)


def round_filters(weight):
    scale = np.abs(weight).max(axis=(1, 2, 3), keepdims=True) / 127
    scale = np.maximum(scale, SMALLEST_SCALE)
    return np.round(weight / scale) * scale


model = timm.create_model("test_resnet", num_classes=4, zero_init_last=False)
arrays = {name: value.numpy().copy() for name, value in model.state_dict().items()}
arrays["layer2.0.conv1.weight"][3] = 0  # A pruned filter.
np.savez("pruned.npz", **{k: round_filters(v) if v.ndim == 4 else v for k, v in arrays.items()})

with np.load("pruned.npz") as saved:
    model.load_state_dict({name: torch.from_numpy(value) for name, value in saved.items()})
optimizer = create_optimizer_v2(model, opt="lamb", lr=1e-3, weight_decay=0.01)
criterion = LabelSmoothingCrossEntropy()
for images, labels in zip(torch.randn(6, 4, 3, 64, 64), torch.randint(4, (6, 4))):
    optimizer.zero_grad()
    criterion(model(images), labels).backward()
    optimizer.step()

print("RESULT", repr(sum(p.double().sum().item() for p in model.parameters())))
