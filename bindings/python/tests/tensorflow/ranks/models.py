"""A small problem for Keras, in version 2 or on any back end of version 3."""

import os
from contextlib import contextmanager
from importlib import import_module

import numpy as np
from numpy.testing import assert_allclose

import halay.keras as hvd

keras = import_module("tf_keras" if os.environ.get("TF_USE_LEGACY_KERAS") else "keras")
KERAS_2, BACKEND = keras.__version__.startswith("2."), keras.backend.backend()
if KERAS_2:
    import tensorflow as tf
to_tensor = tf.convert_to_tensor if KERAS_2 else keras.ops.convert_to_tensor
Variable = tf.Variable if KERAS_2 else keras.Variable
LossScale = keras.mixed_precision.LossScaleOptimizer
RANK, SIZE = hvd.rank(), hvd.size()
BATCH, STEPS = 2, 4
_random = np.random.default_rng(0)
X = _random.normal(size=(BATCH * SIZE * STEPS, 3)).astype("float32")
Y = X @ _random.normal(size=(3, 1)).astype("float32")


def only_if(applies):
    """For a test of one version or back end, which the others have no use for."""
    return lambda test: test if applies else None


@contextmanager
def dtype_policy(name):
    keras.mixed_precision.set_global_policy(name)
    try:
        yield
    finally:
        keras.mixed_precision.set_global_policy("float32")


def network(seed=0, middle=keras.layers.Identity):
    keras.utils.set_random_seed(seed)
    layers = [keras.layers.Dense(4, "tanh"), middle(), keras.layers.Dense(1)]
    return keras.Sequential([keras.Input((3,)), *layers])


def compiled(model, optimizer, **options):
    model.compile(optimizer, "mse", **options)
    return model


def fit_shard(model, *callbacks, batch=BATCH, **options):
    x, y = X[RANK::SIZE], Y[RANK::SIZE]
    return model.fit(x, y, batch, shuffle=False, verbose=0, callbacks=list(callbacks), **options)


def fit_all(model, *callbacks, batch=BATCH, **options):
    """What one process does with the batches of all ranks."""
    how = {"shuffle": False, "verbose": 0, "callbacks": list(callbacks), **options}
    return model.fit(X, Y, batch * SIZE, **how)


def value(tensor):
    return np.array(tensor if KERAS_2 else keras.ops.convert_to_numpy(tensor))


def assert_same_variables(first, second, tolerance=1e-5):
    assert len(first) == len(second) > 0
    for one, other in zip(first, second):
        assert_allclose(value(one), value(other), atol=tolerance, err_msg=one.name)


def assert_same_on_all_ranks(variables):
    own = [value(each).tobytes() for each in variables]
    assert hvd.allgather_object(own) == [own] * SIZE
