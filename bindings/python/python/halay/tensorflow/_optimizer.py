"""One entry to the optimizers of TensorFlow 1 and of Keras."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from halay._basics import Average
from halay._compression import Compressor, NoneCompressor
from halay._gradients import check_groups, check_passes
from halay._process_sets import ProcessSet, global_process_set
from halay.tensorflow._gradients import Gradients
from halay.tensorflow._sessions import SessionOptimizer


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = NoneCompressor,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: int | list[list[Any]] | None = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Returns an optimizer like `optimizer` that uses the gradients of all ranks.

    An optimizer of `tf.compat.v1.train` gives a `SessionOptimizer`. One of Keras gives what
    `halay.keras.DistributedOptimizer` does.

    `backward_passes_per_step` sums that many passes for each update, or averages them with
    `average_aggregated_gradients=True`. With `op=Adasum`, a TF1 optimizer combines the ranks'
    updates and not their gradients. The other options are those of `DistributedGradientTape`.
    """
    check_groups(num_groups, groups)
    check_passes(backward_passes_per_step)
    exchange = Gradients(
        compression,
        sparse_as_dense,
        op,
        gradient_predivide_factor,
        process_set,
        scale_local_gradients,
    )
    passes = (backward_passes_per_step, average_aggregated_gradients)
    if isinstance(optimizer, tf.compat.v1.train.Optimizer):
        name = name or f"Distributed{type(optimizer).__name__}"
        return SessionOptimizer(optimizer, name, exchange, *passes)
    from halay.keras._optimizer import distributed_copy  # which imports this package

    return distributed_copy(optimizer, name, exchange, *passes)
