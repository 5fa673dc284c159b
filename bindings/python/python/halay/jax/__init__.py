"""The collectives of `halay.numpy` for JAX: on pytrees, and within `jit`, `grad` and `vmap`.

import halay.jax as hvd

hvd.init()
gradients = hvd.allreduce(jax.grad(loss)(parameters, batch))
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
    """How arrays travel: `none`, cast by `fp16` or `bf16`, or quantised by `int8` or `int4`."""

    fp16 = _FP16Compressor


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Returns once every member has called it, and its earlier calls are done. Not within `jit`."""
    jax.effects_barrier()
    _exchanges.barrier(process_set)


def join(device: int = -1) -> int:
    """Says that this rank has run out of data, and returns once all have, with the last one."""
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


# A list is a pytree.
grouped_allreduce, grouped_allgather, grouped_reducescatter = allreduce, allgather, reducescatter
allreduce_async = grouped_allreduce_async = _started(allreduce)
allgather_async = grouped_allgather_async = _started(allgather)
reducescatter_async = grouped_reducescatter_async = _started(reducescatter)
broadcast_async, alltoall_async = _started(broadcast), _started(alltoall)
