"""Horovod's interface for TensorFlow: eager, inside `tf.function`, and in TF1 graphs.

```python
import halay.tensorflow as hvd

hvd.init()
gradients = hvd.DistributedGradientTape(tape).gradient(loss, model.trainable_variables)
```

The module has no handles and no `barrier`. It also has `SyncBatchNormalization`, which is that of
`halay.keras`. The collectives have the gradients that `halay.torch` lists. The arguments
`device_dense`, `device_sparse`, `device`, `use_locking`, `use_generic_names`, `inplace` and
`backend`, and `session` of the calls on objects, are accepted for Horovod's scripts and have no
effect.

## Calls in a graph

A call is an asynchronous operation, and holds none of the graph's threads while it waits. Ranks
match calls by name, so they may run them in any order, even with one inter-op thread. In eager code
each call waits, so all ranks must make them in the same order.

- A call's `name` is taken within the name scope, unless `ignore_name_scope=True`. In a
  `tf.function`, a named call runs as soon as its inputs are ready.
- A call with no name is named after its function and its place there, and runs in program order.
- One rank may trace a function more often than another. A function that a graph uses twice gets
  separate names for each use.
- A call runs even if its result is unused.

An allreduce in a graph overwrites its input if nothing else needs that tensor. Other results of 128
KiB or more reuse the memory of earlier results. A process keeps at most as much of that memory as
it once used at the same time.

## Where a call cannot be

Each of these raises NotImplementedError:

- A call under `jit_compile=True`, since XLA cannot compile it.
- A call in the function of `Dataset.map` or `interleave`, since `tf.data` runs that function on
  threads of its own. Make the call in the step that takes the element.
- In a TF1 graph, a call in an old-style loop or in a branch within a loop, since iterations could
  run at the same time. Give the old-style loop `parallel_iterations=1`, or put the loop in a
  `tf.function`.

## Saving

`tf.saved_model.save` keeps a function's calls. To load such a function, import `halay.tensorflow`
first, and call `init` before running it; the job may have another size. Halay cannot tell which
thread runs a loaded function, so run it in one thread at a time, in the same order on all ranks.

## GPUs

TensorFlow places a call as it does any operation, and all ranks must place it alike.
`with tf.device("CPU")` sends it through host memory. TensorFlow gives a plug-in no CUDA stream. So
a thread of Halay's waits for the whole GPU before the call, and the graph goes on only once the
call is done. This path has run neither on a GPU nor on the project's simulation of one.

## Errors

| Cause | Class in `tf.errors` | In eager code, also a |
|---|---|---|
| The ranks' calls do not match | `FailedPreconditionError` | `HalayError` |
| This rank's arguments are refused as the call runs | `InvalidArgumentError` | `ValueError` |
| Any other failure, such as a lost rank | `UnknownError` | `HalayError` |

Arguments that are refused before the call is made raise a plain ValueError, TypeError or
HalayError. Python handles Ctrl-C only once a graph or an eager call returns.

## Threads

Threads may run different functions at the same time, and may take turns with one function. To run
one function in several threads at once, give each thread its own process set or its own names. The
same goes for `Session.run`, and for functions of one name, such as two lambdas or the steps of two
Keras models.

Before a call from any thread but the main one, the ranks check that they are in the same thread. If
they are not, the call fails as a mismatch on all of them. Threads on two ranks are the same if:

- you gave them the same name;
- or they are unnamed, have the same target, and as many threads with that target were created
  before each;
- or they are tasks of a `ThreadPoolExecutor` that run the same function. Calls are refused while
  two tasks run that function.

Functions among a target's or a task's arguments count as part of it. The ranks make the same check
after a call was refused, so a rank that catches the error and goes on alone gets a mismatch.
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
