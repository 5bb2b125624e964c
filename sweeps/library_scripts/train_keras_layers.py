"""Trains a Keras model that takes the logarithm of learned rates. With --fault, the rates come from
a ReLU, so some are 0 from the first step on."""

import os
import sys

import numpy as np

os.environ.update(KERAS_BACKEND="torch", KERAS_HOME=os.path.abspath("keras-home"))

import keras

keras.utils.set_random_seed(0)
x = np.random.randn(64, 6).astype("float32")
y = np.sin(x).sum(axis=1, keepdims=True)

model = keras.Sequential(
    [
        keras.Input((6,)),
        keras.layers.Dense(8, activation="relu" if "--fault" in sys.argv else "softplus"),
        keras.layers.Lambda(keras.ops.log, name="log_rates"),
        keras.layers.Dense(1),
    ]
)
model.compile(optimizer="adam", loss="mse")
model.fit(x, y, batch_size=16, epochs=2, verbose=2)

print("RESULT", repr(sum(p.double().sum().item() for p in model.parameters())))
