"""What Keras 3 needs on TensorFlow."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from halay.keras import _keras3
from halay.keras._keras3 import *  # noqa: F403
from halay.tensorflow._exchanges import broadcast_variables as broadcast_variables
from halay.tensorflow._gradients import Gradients as Gradients
from halay.tensorflow._graphs import as_written as as_written
from halay.tensorflow.elastic import run as run

cond, dense = keras.ops.cond, tf.convert_to_tensor


class Execution(_keras3.Execution):
    def build(self) -> None:
        if self.batches is None:
            return
        model, batch = self._model, self._data[0]
        if not model.run_eagerly:
            # The step is traced only once, since TensorFlow keeps its graph.
            trace = tf.function(lambda: self._train_function([batch]), autograph=False)
            trace.get_concrete_function()
            return
        if not model.built and type(model).train_step is keras.Model.train_step:
            model(keras.utils.unpack_x_y_sample_weight(batch)[0])
        if model.built and model.optimizer is not None:
            _keras3.build_optimizer(model.optimizer, model.trainable_weights)


def new_variable(shape: Any, dtype: Any) -> Any:
    with tf.init_scope():
        return _keras3.new_variable(shape, dtype)
