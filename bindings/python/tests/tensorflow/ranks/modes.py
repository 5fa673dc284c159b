"""The three ways in which TensorFlow runs a function. Each returns NumPy's values."""

from contextlib import contextmanager

import pytest
import tensorflow as tf

import halay.tensorflow as hvd

RANK, SIZE = hvd.rank(), hvd.size()
RANKS = range(SIZE)
FAILURES = tf.errors.FailedPreconditionError
# A call is refused as it is traced, or as it runs.
BAD_ARGUMENTS = (ValueError, tf.errors.InvalidArgumentError)


@contextmanager
def session(threads=1):
    config = tf.compat.v1.ConfigProto(
        inter_op_parallelism_threads=threads, use_per_session_threads=True
    )
    with tf.Graph().as_default(), tf.compat.v1.Session(config=config) as opened:
        yield opened


def eager(function):
    return tf.nest.map_structure(lambda tensor: tensor.numpy(), function())


def traced(function):
    return eager(tf.function(function, autograph=False))


def in_session(function):
    with session() as opened:
        return opened.run(function())


every_mode = pytest.mark.parametrize("run", [eager, traced, in_session])
graph_modes = pytest.mark.parametrize("run", [traced, in_session])
