"""Quantised gradients from Keras, on either back end, on the two hosts of scripts/lab/two-hosts."""

import keras
import numpy as np

import halay.keras as hvd

STEPS = 40


def test_a_keras_optimizer_sends_what_was_dropped_in_later_steps():
    inputs = np.random.default_rng(0).standard_normal((2, 5000), np.float32)
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input([5000]), layer])
    optimizer = hvd.DistributedOptimizer(
        keras.optimizers.SGD(1.0), compression=hvd.Compression.int4
    )
    # The gradient is the input, whatever the weights.
    model.compile(optimizer, lambda _, output: keras.ops.sum(output), jit_compile=False)
    errors = []
    for step in range(1, STEPS + 1):
        model.train_on_batch(inputs[hvd.rank()][None], np.zeros(1))
        errors.append(np.abs(layer.get_weights()[0][:, 0] + step * inputs.mean(0)).max())
    assert errors[0] > 0.05 and max(errors) < 4.5 / 6.8
