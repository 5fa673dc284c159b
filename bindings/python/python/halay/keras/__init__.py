"""Horovod's interface for Keras 2, and for Keras 3 on TensorFlow, PyTorch or JAX.

```python
import halay.keras as hvd

hvd.init()
model.compile(optimizer=hvd.DistributedOptimizer(keras.optimizers.Adam()), loss="mse")
model.fit(x, y, callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)])
```

The collectives take anything that Keras can make a tensor of, and return the back end's tensor.
Halay imports only the framework in use. It uses `tf_keras` if `TF_USE_LEGACY_KERAS=1` is set,
unless that package is missing or the program has already imported Keras 3 as `keras`.

## What changes in `compile` and `fit`

Keras makes some decisions in each process alone. Importing this module amends `fit`, loss scaling
and the choice of XLA, so that the ranks make those decisions together. This applies to a model that
has a distributed optimizer. It also applies, except to `compile`, to a model that has both a
`train_step` of its own and a `BroadcastGlobalVariablesCallback`. It costs two small allreduces for
each batch.

- On TensorFlow, `jit_compile="auto"` leaves XLA off, since XLA cannot compile Halay's calls. With a
  distributed tape in your own `train_step`, give `compile` `jit_compile=False`. On JAX, steps are
  compiled as usual.
- If one rank's float16 gradients overflow under loss scaling, all ranks skip the step.
- If a callback such as `TerminateOnNaN` stops one rank, all stop after that batch or epoch.
- If any rank has a callback that watches a metric, such as `EarlyStopping`, `ReduceLROnPlateau` or
  a checkpoint of the best model, all callbacks and the history get each epoch's metrics as means
  over the ranks.
- Give `BackupAndRestore` to the rank that broadcasts. All ranks resume from its epoch and state.
- On TensorFlow, callbacks still run once for the steps of `steps_per_execution`, but each step is a
  call from Python.
- On JAX, `fit` waits for each step.

## What `fit` refuses

Where the ranks would diverge or wait for each other, `fit` raises the same ValueError on all of
them. That happens if the ranks:

- start from different trainable weights or optimizer state. Add a
  `BroadcastGlobalVariablesCallback`.
- have different numbers of batches. Give a `steps_per_epoch` that all reach.
- have different epochs or learning rates. Give all the same `initial_epoch`, `epochs`,
  `restore_best_weights` and callbacks for the rate.
- have optimizers with different settings. Compile alike, and see `load_model` for the settings that
  a saved model lacks.
- would write the same checkpoint or backup on one host. Give that callback to one rank, or give
  each rank its own path.
- get different weights from the first step, in a `train_step` of your own under `run_eagerly`. Call
  `model.build` first.

One `fit` with `steps_per_epoch=1` and one epoch may start from different weights, because elastic
scripts create their variables that way before they sync them. The model's next `fit` with the same
ranks is checked.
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
"""The `Compression` of the back end's module: `halay.tensorflow`, `halay.torch` or `halay.jax`."""
_amend_keras()
