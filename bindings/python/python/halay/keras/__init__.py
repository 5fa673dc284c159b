"""Horovod's interface for Keras 2, and for Keras 3 on TensorFlow, PyTorch or JAX.

import halay.keras as hvd

hvd.init()
model.compile(optimizer=hvd.DistributedOptimizer(keras.optimizers.Adam()), loss="mse")
model.fit(x, y, callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)])
"""

from __future__ import annotations

from halay import _basics
from halay._basics import *  # noqa: F403
from halay._objects import allgather_object, broadcast_object
from halay.keras import callbacks, elastic
from halay.keras._backend import framework as _framework
from halay.keras._batch_norm import SyncBatchNormalization
from halay.keras._defaults import amend_keras as _amend_keras
from halay.keras._optimizer import DistributedOptimizer, PartialDistributedOptimizer, load_model
from halay.keras._values import (
    allgather,
    allreduce,
    broadcast,
    broadcast_global_variables,
    reducescatter,
)

__all__ = [
    "Compression",
    "DistributedOptimizer",
    "PartialDistributedOptimizer",
    "SyncBatchNormalization",
    "allgather",
    "allgather_object",
    "allreduce",
    "broadcast",
    "broadcast_global_variables",
    "broadcast_object",
    "callbacks",
    "elastic",
    "load_model",
    "reducescatter",
]
__all__ += _basics.__all__

Compression = _framework.Compression
_amend_keras()
