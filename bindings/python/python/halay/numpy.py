"""Horovod's collectives for NumPy arrays, with the signatures of `halay.torch`.

```python
import halay.numpy as hvd

hvd.init()
mean = hvd.allreduce(gradient, name="gradient")
```

A call that is not in place also takes anything that `numpy.asarray` does. The documentation of the
`halay` package has the rules that all calls follow.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from halay import _basics, _job, elastic
from halay._basics import *  # noqa: F403
from halay._compression import Codec, Compressions
from halay._eager import Framework, poll, synchronize
from halay._exchanges import Exchanges, barrier, join
from halay._native import Output
from halay._objects import allgather_object, broadcast_object
from halay._reductions import Reductions

__all__ = [
    "Compression",
    "allgather",
    "allgather_async",
    "allgather_object",
    "alloc",
    "allreduce",
    "allreduce_",
    "allreduce_async",
    "allreduce_async_",
    "alltoall",
    "alltoall_async",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_async",
    "broadcast_async_",
    "broadcast_object",
    "elastic",
    "grouped_allgather",
    "grouped_allgather_async",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "grouped_reducescatter",
    "grouped_reducescatter_async",
    "join",
    "poll",
    "reducescatter",
    "reducescatter_async",
    "synchronize",
]
__all__ += _basics.__all__

_Array = NDArray[Any]


class _NumPy(Framework[_Array]):
    def dense(self, tensor: _Array, *, to_write: bool = False) -> _Array:
        if to_write and not (isinstance(tensor, np.ndarray) and tensor.flags.writeable):
            raise ValueError("a call in place needs a writable array; use the form without _")
        array = tensor if isinstance(tensor, np.ndarray) else np.asarray(tensor)
        if array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative:
            return array
        return np.array(array, array.dtype.newbyteorder("="), order="C")

    def lend(self, tensor: _Array) -> object:
        # NumPy refuses to resize an array that has a weak reference, even with refcheck=False.
        owner = tensor.base if isinstance(tensor.base, np.ndarray) else tensor
        return tensor, weakref.ref(owner)

    def addresses(self, tensor: _Array) -> tuple[int, int]:
        if not isinstance(tensor, np.ndarray) or not tensor.size:
            return 0, 0
        start = tensor.__array_interface__["data"][0]
        spans = [(length - 1) * stride for length, stride in zip(tensor.shape, tensor.strides)]
        start += sum(span for span in spans if span < 0)
        return start, start + sum(map(abs, spans)) + tensor.itemsize

    def empty_like(self, tensor: _Array) -> _Array:
        return np.empty(tensor.shape, tensor.dtype)

    def assign(self, target: _Array, source: _Array) -> None:
        target[...] = source

    def adopt(self, output: Output, like: _Array) -> _Array:
        return np.asarray(output)

    def counts(self, rows: list[int]) -> _Array:
        return np.array(rows, np.int32)


class _FP16Compressor:
    _codec: Codec = "fp16", []

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        array = np.asarray(tensor)
        return (array.astype(np.float16) if array.dtype.kind == "f" else array), array.dtype

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tensor.astype(ctx, copy=False)


class Compression(Compressions):
    """The values for a `compression` argument. Its base class has the details."""

    fp16 = _FP16Compressor
    """Casts to float16, which has 11 significant bits and no value above 65,504."""


def alloc(shape: int | Sequence[int], dtype: DTypeLike = np.float32) -> _Array:
    """Returns zeros in shared memory, which the ranks of one host reduce in place with no copy.

    Allocating is slow, so keep the array. `docs/library.md` says which calls gain from it.
    """
    layout = np.broadcast_to(np.zeros((), dtype), shape)
    memory = np.asarray(_job.current().world.alloc(layout.nbytes))
    return memory.view(layout.dtype).reshape(layout.shape)


_reductions, _exchanges = Reductions(_NumPy()), Exchanges(_NumPy())

allreduce = _reductions.allreduce
allreduce_ = _reductions.allreduce_
allreduce_async = _reductions.allreduce_async
allreduce_async_ = _reductions.allreduce_async_
grouped_allreduce = _reductions.grouped_allreduce
grouped_allreduce_ = _reductions.grouped_allreduce_
grouped_allreduce_async = _reductions.grouped_allreduce_async
grouped_allreduce_async_ = _reductions.grouped_allreduce_async_
reducescatter = _reductions.reducescatter
reducescatter_async = _reductions.reducescatter_async
grouped_reducescatter = _reductions.grouped_reducescatter
grouped_reducescatter_async = _reductions.grouped_reducescatter_async

allgather = _exchanges.allgather
allgather_async = _exchanges.allgather_async
grouped_allgather = _exchanges.grouped_allgather
grouped_allgather_async = _exchanges.grouped_allgather_async
broadcast = _exchanges.broadcast
broadcast_ = _exchanges.broadcast_
broadcast_async = _exchanges.broadcast_async
broadcast_async_ = _exchanges.broadcast_async_
alltoall = _exchanges.alltoall
alltoall_async = _exchanges.alltoall_async
