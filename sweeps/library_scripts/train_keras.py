"""Trains a regressor with Keras's `fit` on the torch backend, under a polynomial decay of the
learning rate. With --fault, the decay is planned for fewer steps than the run takes."""

import os
import sys

import numpy as np

os.environ.update(KERAS_BACKEND="torch", KERAS_HOME=os.path.abspath("keras-home"))

import keras

keras.utils.set_random_seed(0)
EPOCHS, BATCHES = 2, 8


class PolyDecay(keras.optimizers.schedules.LearningRateSchedule):
    def __init__(self, peak, steps):
        self.peak, self.steps = peak, steps

    def __call__(self, step):
        remaining = 1 - keras.ops.cast(step, "float32") / self.steps
        return self.peak * keras.ops.power(remaining, 0.9)


x = np.random.randn(16 * BATCHES, 6).astype("float32")
y = np.sin(x).sum(axis=1, keepdims=True)

model = keras.Sequential(
    [keras.Input((6,)), keras.layers.Dense(16, activation="tanh"), keras.layers.Dense(1)]
)
planned = BATCHES if "--fault" in sys.argv else EPOCHS * BATCHES
model.compile(optimizer=keras.optimizers.Adam(PolyDecay(0.01, planned)), loss="mse")
model.fit(x, y, batch_size=16, epochs=EPOCHS, verbose=2)

print("RESULT", repr(sum(p.double().sum().item() for p in model.parameters())))
