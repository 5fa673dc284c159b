"""Batch normalization over the batches of all ranks."""

from __future__ import annotations

import math
from typing import Any

import keras
from keras import ops

from halay._basics import Sum
from halay.keras._backend import framework


class SyncBatchNormalization(keras.layers.BatchNormalization):  # type: ignore[misc]
    """In training, it takes the mean and variance of all ranks' inputs, however many each has."""

    def __init__(self, fused: bool | None = False, **kwargs: Any) -> None:
        if fused:
            raise ValueError("SyncBatchNormalization has no fused form; leave fused out")
        super().__init__(**kwargs)
        self.supports_jit = False

    def _moments(self, inputs: Any, mask: Any) -> tuple[Any, Any]:
        if mask is None:
            count = math.prod(ops.shape(inputs)[axis] for axis in self._reduction_axes)
        else:
            count = ops.sum(ops.cast(mask, "int64"))
        count = ops.cast(count, "float64")
        # In float64 the squares lose nothing that matters, so one call is enough.
        mean, variance = (
            ops.cast(ops.where(count > 0, moment, ops.zeros_like(moment)), "float64")
            for moment in super()._moments(inputs, mask)
        )
        sums = [count, count * mean, count * (variance + mean * mean)]
        count, total, squares = framework.grouped_allreduce(sums, op=Sum)
        count = count + ops.cast(count == 0, "float64")
        mean = total / count
        variance = ops.relu(ops.cast(squares / count - mean * mean, inputs.dtype))
        return ops.cast(mean, inputs.dtype), variance


keras.saving.register_keras_serializable("halay")(SyncBatchNormalization)
