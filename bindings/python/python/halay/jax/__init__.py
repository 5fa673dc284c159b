"""The collectives of `halay.numpy` for JAX: on pytrees, and within `jit`, `grad` and `vmap`.

```python
import halay.jax as hvd

hvd.init()
gradients = hvd.allreduce(jax.grad(loss)(parameters, batch))
```

The leaves of a pytree travel as one call for each element type. `vmap` makes one call for the whole
batch, and `Adasum` refuses it. Every call returns before it is done, as JAX's own operations do.

## Gradients

The gradient on each rank is that of the sum of all ranks' losses, as with `jax.lax.psum`. This
differs from Horovod's rules, which Halay's other modules follow, and which average the gradients of
`allgather` and `broadcast`.

## Order and threads

A thread's calls run one at a time, in program order, across compiled functions too. None is
dropped, even if its result is unused. To keep that order, JAX dispatches a function that holds a
call from Python and not by its fast path, and limits the function to one device.

Threads that make calls at the same time each need their own `name` or process set. A call with no
name fails if the ranks traced it in different threads; `halay.tensorflow` says which threads count
as the same. Halay cannot tell which thread runs a function that is already compiled, so share no
such function between threads.

## Errors

A failed call raises `jax.errors.JaxRuntimeError`, with Halay's text, where its result is first
needed. The thread's later calls then fail too. When `elastic.run` changes the ranks, it clears
JAX's caches, since compiled shapes depend on the number of ranks.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from halay import _basics, _exchanges, elastic
from halay._basics import *  # noqa: F403
from halay._compression import Codec, Compressions
from halay._eager import Operation, issue, poll, synchronize
from halay._objects import allgather_object, broadcast_object
from halay._process_sets import ProcessSet, global_process_set
from halay.jax._collectives import allgather, allreduce, alltoall, broadcast, reducescatter

__all__ = [
    "Compression",
    "allgather",
    "allgather_async",
    "allgather_object",
    "allreduce",
    "allreduce_async",
    "alltoall",
    "alltoall_async",
    "barrier",
    "broadcast",
    "broadcast_async",
    "broadcast_object",
    "elastic",
    "grouped_allgather",
    "grouped_allgather_async",
    "grouped_allreduce",
    "grouped_allreduce_async",
    "grouped_reducescatter",
    "grouped_reducescatter_async",
    "join",
    "poll",
    "reducescatter",
    "reducescatter_async",
    "synchronize",
]
__all__ += _basics.__all__


class _FP16Compressor:
    _codec: Codec = "fp16", []

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        is_wide = tensor.dtype in (jnp.float32, jnp.float64)
        return (tensor.astype(jnp.float16) if is_wide else tensor), tensor.dtype

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tensor.astype(ctx)


class Compression(Compressions):
    """The values for a `compression` argument. Its base class has the details."""

    fp16 = _FP16Compressor
    """Casts to float16, which has 11 significant bits and no value above 65,504."""


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Returns once every member has finished its earlier calls and called it. Not within `jit`."""
    jax.effects_barrier()
    _exchanges.barrier(process_set)


def join(device: int = -1) -> int:
    """Waits until all ranks have run out of data and called it, and returns the last rank to do so.

    Call it outside `jit`. It is otherwise the same as `halay.numpy.join`.
    """
    jax.effects_barrier()
    return _exchanges.join(device)


class _Dispatched:
    """A result that JAX may still be computing."""

    def __init__(self, result: Any) -> None:
        self._result = result

    def is_done(self) -> bool:
        return all(
            leaf.is_ready() for leaf in jax.tree.leaves(self._result) if hasattr(leaf, "is_ready")
        )

    has_finished = is_done

    def wait(self) -> list[Any]:
        return [jax.block_until_ready(self._result)]

    def wait_for(self, seconds: float) -> bool:
        return self.is_done()


def _started(collective: Callable[..., Any]) -> Callable[..., int]:
    """Every call of JAX's returns before it is done, so this only adds a handle."""

    @functools.wraps(collective)
    def start(*args: Any, **kwargs: Any) -> int:
        return issue(Operation(_Dispatched(collective(*args, **kwargs)), lambda got: got[0]))

    return start


grouped_allreduce = allreduce
"""The same function as `allreduce`, since a list is a pytree."""
grouped_allgather = allgather
"""The same function as `allgather`, since a list is a pytree."""
grouped_reducescatter = reducescatter
"""The same function as `reducescatter`, since a list is a pytree."""
allreduce_async = grouped_allreduce_async = _started(allreduce)
"""Takes the arguments of `allreduce`, and returns a handle for `synchronize`."""
allgather_async = grouped_allgather_async = _started(allgather)
"""Takes the arguments of `allgather`, and returns a handle for `synchronize`."""
reducescatter_async = grouped_reducescatter_async = _started(reducescatter)
"""Takes the arguments of `reducescatter`, and returns a handle for `synchronize`."""
broadcast_async = _started(broadcast)
"""Takes the arguments of `broadcast`, and returns a handle for `synchronize`."""
alltoall_async = _started(alltoall)
"""Takes the arguments of `alltoall`, and returns a handle for `synchronize`."""
