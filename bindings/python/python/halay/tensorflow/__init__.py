"""Horovod's interface for TensorFlow: eager, inside `tf.function`, and in TF1 graphs.

import halay.tensorflow as hvd

hvd.init()
gradients = hvd.DistributedGradientTape(tape).gradient(loss, model.trainable_variables)
"""

from __future__ import annotations

from typing import Any

from halay import _basics
from halay._basics import *  # noqa: F403
from halay.tensorflow import elastic
from halay.tensorflow._exchanges import (
    allgather,
    allgather_object,
    alltoall,
    broadcast,
    broadcast_,
    broadcast_object,
    broadcast_object_fn,
    broadcast_variables,
    grouped_allgather,
    join,
)
from halay.tensorflow._layout import (
    PROCESS_SET_ERROR_INIT,
    PROCESS_SET_ERROR_UNKNOWN_SET,
    local_rank_op,
    local_size_op,
    process_set_included_op,
    rank_op,
    size_op,
)
from halay.tensorflow._optimizer import DistributedOptimizer
from halay.tensorflow._reductions import (
    allreduce,
    grouped_allreduce,
    grouped_reducescatter,
    reducescatter,
)
from halay.tensorflow._sessions import BroadcastGlobalVariablesHook, broadcast_global_variables
from halay.tensorflow._tape import DistributedGradientTape, PartialDistributedGradientTape
from halay.tensorflow._tensors import Compression

__all__ = [
    "PROCESS_SET_ERROR_INIT",
    "PROCESS_SET_ERROR_UNKNOWN_SET",
    "BroadcastGlobalVariablesHook",
    "Compression",
    "DistributedGradientTape",
    "DistributedOptimizer",
    "PartialDistributedGradientTape",
    "allgather",
    "allgather_object",
    "allreduce",
    "alltoall",
    "broadcast",
    "broadcast_",
    "broadcast_global_variables",
    "broadcast_object",
    "broadcast_object_fn",
    "broadcast_variables",
    "elastic",
    "grouped_allgather",
    "grouped_allreduce",
    "grouped_reducescatter",
    "join",
    "local_rank_op",
    "local_size_op",
    "process_set_included_op",
    "rank_op",
    "reducescatter",
    "size_op",
]
__all__ += _basics.__all__


def __getattr__(name: str) -> Any:
    """The one name that needs Keras is imported on first use."""
    if name != "SyncBatchNormalization":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from halay.keras import SyncBatchNormalization

    return SyncBatchNormalization
