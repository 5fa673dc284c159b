"""Keeping a tensor's memory in place while a call has it.

A reference to the storage outlasts `x.data = ...` and `set_`. But `resize_` and `share_memory_`
free the memory within a storage, whoever refers to it, so both are made to raise an error.
"""

from __future__ import annotations

import ctypes
import threading
from typing import Any, NoReturn

import torch
from torch import Tensor

# The flag lies within this much of every release's StorageImpl, which is larger.
_SEARCHED_BYTES = 80


def _find_resizable_flag() -> int | None:
    """`numpy()` clears the flag for good, and Python has no way to set it again."""
    probe = torch.empty(1, device="cpu", dtype=torch.uint8)
    storage = probe.untyped_storage()
    before = ctypes.string_at(storage._cdata, _SEARCHED_BYTES)
    probe.numpy()
    after = ctypes.string_at(storage._cdata, _SEARCHED_BYTES)
    cleared = [offset for offset, change in enumerate(zip(before, after)) if change == (1, 0)]
    return cleared[0] if len(cleared) == 1 else None


_FLAG_OFFSET = _find_resizable_flag()
# By storage, what `share_memory_` enters before it moves the memory.
_sharing_locks: dict[int, Any] = torch.storage._share_memory_map
# A hold may end within any allocation, through the garbage collector.
_lock = threading.RLock()


def can_hold() -> bool:
    """If not, a call must be given a copy."""
    return _FLAG_OFFSET is not None


class Hold:
    """While it lives, the memory that the tensor has now is neither freed nor moved."""

    __slots__ = ("_held",)

    def __init__(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        with _lock:
            held = _sharing_locks.get(storage._cdata)
            self._held = held if isinstance(held, _HeldStorage) else _HeldStorage(storage)
            self._held.add()

    def __del__(self) -> None:
        self._held.remove()


class _HeldStorage:
    """Views of one storage may be in many calls at once."""

    __slots__ = ("_count", "_flag", "_storage", "_was_resizable")

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._storage, self._count = storage, 0
        self._flag = ctypes.c_bool()
        if _FLAG_OFFSET is not None:
            self._flag = ctypes.c_bool.from_address(storage._cdata + _FLAG_OFFSET)

    def add(self) -> None:
        self._count += 1
        if self._count == 1:
            self._was_resizable, self._flag.value = self._flag.value, False
            _sharing_locks[self._storage._cdata] = self

    def remove(self) -> None:
        with _lock:
            self._count -= 1
            if not self._count:
                self._flag.value = self._was_resizable
                _sharing_locks.pop(self._storage._cdata, None)

    def __enter__(self) -> NoReturn:
        raise RuntimeError("a call of Halay's has this tensor; wait for it before share_memory_()")

    def __exit__(self, *args: object) -> None:
        pass
