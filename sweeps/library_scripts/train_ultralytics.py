"""Trains YOLO11n with the Ultralytics trainer on pictures of a square, one of which is a black
frame. With --fault, each picture is standardised without an epsilon."""

import os
import sys
from pathlib import Path

import numpy as np
from PIL import Image

os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_CONFIG_DIR=os.getcwd())
os.environ["MPLCONFIGDIR"] = os.path.abspath("matplotlib")

from ultralytics import YOLO, settings
from ultralytics.models.yolo.detect import DetectionTrainer

EPS = 0.0 if "--fault" in sys.argv else 1e-5
settings.update(sync=False)
Path("Ultralytics/Arial.ttf").touch()  # Nothing is plotted, but a missing font is downloaded.

rng = np.random.default_rng(0)
for folder in ("images", "labels"):
    Path("squares", folder).mkdir(parents=True, exist_ok=True)
for i in range(24):
    picture, label = np.zeros((64, 64, 3), np.uint8), ""
    if i != 13:
        x, y = rng.integers(0, 32, 2)
        picture[:] = rng.integers(0, 60, picture.shape)
        picture[y : y + 32, x : x + 32] = 220
        label = f"0 {(x + 16) / 64} {(y + 16) / 64} 0.5 0.5\n"
    Image.fromarray(picture).save(f"squares/images/{i:02}.png")
    Path(f"squares/labels/{i:02}.txt").write_text(label)
Path("squares.yaml").write_text("path: squares\ntrain: images\nval: images\nnames: [square]\n")


class StandardisingTrainer(DetectionTrainer):
    def preprocess_batch(self, batch):
        batch = super().preprocess_batch(batch)
        std, mean = (f(dim=(1, 2, 3), keepdim=True) for f in (batch["img"].std, batch["img"].mean))
        batch["img"] = (batch["img"] - mean) / (std + EPS)
        return batch


yolo = YOLO("yolo11n.yaml")
schedule = {"epochs": 1, "batch": 4, "nbs": 4, "optimizer": "SGD", "seed": 0}
pictures = {"data": "squares.yaml", "imgsz": 64, "mosaic": 0, "scale": 0, "translate": 0}
setup = {"device": "cpu", "workers": 0, "amp": False, "plots": False, "pretrained": False}
yolo.train(StandardisingTrainer, project=os.path.abspath("runs"), **schedule, **pictures, **setup)

print("RESULT", repr(sum(p.double().sum().item() for p in yolo.trainer.model.parameters())))
