"""Memory for results. TensorFlow aborts the process if it is lent any that is not aligned."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

ALIGNMENT = 64
# From this size malloc may map fresh pages, and faulting them in costs more than an allreduce.
RECYCLED_BYTES = 128 << 10

_Bytes = NDArray[np.uint8]

# Blocks come back on any thread, even in the middle of `_take`, so there can be no lock. Each step
# on these lists is atomic.
_spare: dict[int, list[_Bytes]] = {}


def aligned_array(shape: Sequence[int], dtype: np.dtype[Any]) -> NDArray[Any]:
    """An array that is not initialized. A large one's memory is used again once it is dropped."""
    size = math.prod(shape) * dtype.itemsize
    if size < RECYCLED_BYTES:
        return np.ndarray(shape, dtype, _allocate(size))
    block = _take(size)
    array: NDArray[Any] = np.ndarray(shape, dtype, block)
    weakref.finalize(array, _give_back, block).atexit = False
    return array


def _take(size: int) -> _Bytes:
    try:
        return _spare[size].pop()
    except (KeyError, IndexError):
        # So the blocks never add up to more than was once in use at the same time.
        _release(size)
        return _allocate(size)


def _give_back(block: _Bytes) -> None:
    _spare.setdefault(len(block), []).append(block)


def _release(size: int) -> None:
    for other in list(_spare):
        if size <= 0:
            return
        size -= other * len(_spare.pop(other, ()))


def _allocate(size: int) -> _Bytes:
    block = np.empty(size + ALIGNMENT, np.uint8)
    start = -block.ctypes.data % ALIGNMENT
    return block[start : start + size]
