"""What Keras needs on TensorFlow. `_on_torch` has the same names."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from halay.tensorflow._exchanges import broadcast_variables
from halay.tensorflow._gradients import Gradients
from halay.tensorflow._graphs import as_written
from halay.tensorflow.elastic import run

__all__ = [
    "Gradients",
    "as_written",
    "broadcast_variables",
    "build",
    "dense",
    "outside_graph",
    "run",
]

dense, outside_graph = tf.convert_to_tensor, tf.init_scope


def build(model: Any, train_function: Any, batch: Any) -> None:
    """Makes the variables that the first step would make, and takes no step."""
    if not model.run_eagerly:
        # The step is traced only once, since TensorFlow keeps its graph.
        trace = tf.function(lambda: train_function([batch]), autograph=False)
        trace.get_concrete_function()
        return
    if not model.built and type(model).train_step is keras.Model.train_step:
        model(keras.utils.unpack_x_y_sample_weight(batch)[0])
    if model.built and model.optimizer is not None and not model.optimizer.built:
        model.optimizer.build(model.trainable_weights)
