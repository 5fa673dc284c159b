"""What Keras needs on TensorFlow. `_on_torch` has the same names."""

from __future__ import annotations

import tensorflow as tf

from halay.tensorflow._exchanges import broadcast_variables
from halay.tensorflow._gradients import Gradients
from halay.tensorflow._graphs import as_written
from halay.tensorflow.elastic import run

__all__ = ["Gradients", "as_written", "broadcast_variables", "dense", "outside_graph", "run"]

dense, outside_graph = tf.convert_to_tensor, tf.init_scope
