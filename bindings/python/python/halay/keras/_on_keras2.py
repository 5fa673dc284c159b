"""What Keras 2 needs. `_keras3` says what each name is for."""

from __future__ import annotations

import functools
from types import SimpleNamespace
from typing import Any

import numpy as np
import tensorflow as tf

from halay._objects import broadcast_object
from halay.keras._keras2_optimizers import *  # noqa: F403
from halay.keras._keras2_optimizers import build_optimizer
from halay.keras._library import keras
from halay.tensorflow._exchanges import broadcast_variables as broadcast_variables
from halay.tensorflow._gradients import Gradients as Gradients
from halay.tensorflow._graphs import as_written as as_written
from halay.tensorflow.elastic import run as run

cond, dense, flatten = tf.cond, tf.convert_to_tensor, tf.nest.flatten
ops = SimpleNamespace(
    cast=tf.cast,
    convert_to_numpy=np.asarray,
    convert_to_tensor=tf.convert_to_tensor,
    equal=tf.equal,
    is_tensor=tf.is_tensor,
    relu=tf.nn.relu,
    shape=tf.shape,
    sum=tf.reduce_sum,
    where=tf.where,
    zeros=tf.zeros,
    zeros_like=tf.zeros_like,
)


class Execution:
    """Keras 2 fetches data within its graph, too late to tell the others that there is none."""

    def __init__(self, model: Any, train_function: Any, iterator: Any) -> None:
        self._model, self._train_function, self._iterator = model, train_function, iterator
        self.batches: int | None = None
        is_own = type(model).make_train_function is keras.Model.make_train_function
        if is_own and isinstance(iterator, tf.data.Iterator):
            # Unlike a batch, an Optional has the dataset's shapes, so one trace serves all.
            self._wanted = int(model.steps_per_execution)
            fetched = (iterator.get_next_as_optional() for _ in range(self._wanted))
            self._data = [each for each in fetched if each.has_value()]
            if not self._data:
                raise StopIteration
            self.batches = len(self._data)

    def build(self) -> None:
        if self.batches is None:
            return
        model = self._model
        if not model.run_eagerly:
            self._single_step().get_concrete_function(self._data[0])
            return
        if not model.built and type(model).train_step is keras.Model.train_step:
            model(keras.utils.unpack_x_y_sample_weight(self._data[0].get_value())[0])
        if model.built and model.optimizer is not None:
            build_optimizer(model.optimizer, model.trainable_weights)

    def run(self) -> Any:
        if self.batches is None:
            return self._train_function(self._iterator)
        for batch in self._data:
            logs = self._single_step()(batch)
        if self.batches < self._wanted:
            # That is how `fit` learns that the data has run out.
            raise StopIteration
        return logs

    def _single_step(self) -> Any:
        """It is kept on Keras's function, so that whatever discards that discards it too."""
        cache = vars(self._train_function)
        if "_halay_single_step" not in cache:
            cache["_halay_single_step"] = _make_single_step(self._model)
        return cache["_halay_single_step"]


def _make_single_step(model: Any) -> Any:
    attributes = vars(model)
    kept = {name: attributes[name] for name in ("train_function", "_steps_per_execution")}
    attributes["_steps_per_execution"] = None
    try:
        own = model.make_train_function(force=True)
    finally:
        attributes.update(kept)
    step = getattr(own, "python_function", own)

    def train_function(batch: Any) -> Any:
        return step(iter([batch.get_value()]))

    if model.run_eagerly:
        return train_function
    # TensorBoard draws the graph that it finds here.
    model.train_tf_function = tf.function(train_function, reduce_retracing=True)
    return model.train_tf_function


def resume_like(model: Any, root_rank: int) -> None:
    name = "_maybe_load_initial_counters_from_ckpt"
    own = functools.partial(getattr(type(model), name), model)

    def initial_counters(steps_per_epoch: int | None, initial_epoch: int) -> Any:
        del vars(model)[name]
        has_backup = getattr(model, "_training_state", None) is not None
        counters = own(steps_per_epoch, initial_epoch) if has_backup else None
        return broadcast_object(counters, root_rank) or (initial_epoch, 0)

    vars(model)[name] = initial_counters


def weights_of(model: Any, kind: str = "weights") -> list[Any]:
    try:
        return list(getattr(model, kind))
    except ValueError:
        # The model is not built, though some of its layers may be.
        return [weight for layer in model.layers for weight in weights_of(layer, kind)]


def name_of(variable: Any) -> str:
    return str(variable.name).removesuffix(":0")


def new_variable(shape: Any, dtype: Any) -> Any:
    with tf.init_scope():
        return tf.Variable(tf.zeros(shape, dtype), trainable=False)


def batch_norm_axes(
    layer: Any, reduction_axes: Any, keep_dims: bool, mask: Any = None
) -> tuple[Any, Any]:
    return reduction_axes, mask
