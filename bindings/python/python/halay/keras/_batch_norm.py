"""Batch normalization over the batches of all ranks."""

from __future__ import annotations

import math
from typing import Any

from halay._basics import Sum
from halay.keras._backend import NAME, backend, framework, ops
from halay.keras._library import keras

# JAX has no types of 64 bits by default.
_INTEGER, _FLOAT = ("int32", "float32") if NAME == "jax" else ("int64", "float64")


class SyncBatchNormalization(keras.layers.BatchNormalization):  # type: ignore[misc]
    """A `BatchNormalization` that trains on the mean and variance of all ranks' inputs.

    Ranks are weighted by their rows, and masks are honoured. The layer makes one allreduce in each
    direction of a step, or two on JAX. A saved model that has this layer needs Halay to load.
    """

    def __init__(self, fused: bool | None = False, **kwargs: Any) -> None:
        if fused:
            raise ValueError("SyncBatchNormalization has no fused form; leave fused out")
        super().__init__(**kwargs)
        self.supports_jit = NAME == "jax"
        # Keras 2 would take the moments within its fused kernel.
        self.fused = False

    def _moments(self, inputs: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        axes, mask = backend.batch_norm_axes(self, *args, **kwargs)
        if mask is None:
            count = math.prod(ops.shape(inputs)[axis] for axis in axes)
        else:
            count = ops.sum(ops.cast(mask, _INTEGER))
        count = ops.cast(count, _FLOAT)
        own = (
            ops.cast(ops.where(count > 0, moment, ops.zeros_like(moment)), _FLOAT)
            for moment in super()._moments(inputs, *args, **kwargs)
        )
        mean, variance = (_pool_in_two_calls if _FLOAT == "float32" else _pool)(count, *own)
        return ops.cast(mean, inputs.dtype), ops.relu(ops.cast(variance, inputs.dtype))


def _pool(count: Any, mean: Any, variance: Any) -> tuple[Any, Any]:
    """In float64 the squares lose nothing that matters, so one call is enough."""
    mean, squares = _weighted_means(count, mean, variance + mean * mean)
    return mean, squares - mean * mean


def _pool_in_two_calls(count: Any, mean: Any, variance: Any) -> tuple[Any, Any]:
    (pooled,) = _weighted_means(count, mean)
    return pooled, _weighted_means(count, variance + (mean - pooled) ** 2)[0]


def _weighted_means(count: Any, *values: Any) -> list[Any]:
    total, *sums = framework.grouped_allreduce([count, *(count * each for each in values)], op=Sum)
    total = total + ops.cast(total == 0, _FLOAT)
    return [each / total for each in sums]


keras.saving.register_keras_serializable("halay")(SyncBatchNormalization)
