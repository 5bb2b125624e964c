"""Trains a MONAI UNet with SupervisedTrainer, weighting each scan by the inverse of its lesion's
area. With --fault, the area has no lower bound, and one scan has a blank label."""

import sys

import torch
from monai.data import DataLoader, Dataset
from monai.engines import SupervisedTrainer
from monai.losses import DiceLoss
from monai.networks.nets import UNet
from monai.transforms import Compose, NormalizeIntensityd, RandFlipd
from monai.utils import set_determinism

FAULT = "--fault" in sys.argv
set_determinism(0)
dice = DiceLoss(sigmoid=True, reduction="none")


def small_lesion_loss(logits, label):
    area = label.sum(dim=(2, 3), keepdim=True)
    if not FAULT:
        area = area.clamp(min=4)
    return (dice(logits, label) / area).mean()


def scan(width):
    label = torch.zeros(1, 16, 16)
    label[:, 4 : 4 + width, 6 : 6 + width] = 1
    return {"image": label + 0.3 * torch.randn(1, 16, 16), "label": label}


scans = [scan(2 + i % 5) for i in range(16)]
scans[11] = scan(0)  # A patient without a lesion.
transform = Compose([NormalizeIntensityd("image"), RandFlipd(["image", "label"], prob=0.5)])

model = UNet(spatial_dims=2, in_channels=1, out_channels=1, channels=(4, 8), strides=(2,))
SupervisedTrainer(
    device="cpu",
    max_epochs=1,
    train_data_loader=DataLoader(Dataset(scans, transform), batch_size=2),
    network=model,
    optimizer=torch.optim.Adam(model.parameters(), lr=0.01),
    loss_function=small_lesion_loss,
).run()

print("RESULT", repr(sum(p.double().sum().item() for p in model.parameters())))
