"""Keeping a tensor's memory in place while a call has it.

A reference to the storage outlasts `x.data = ...` and `set_`. But `resize_` and `share_memory_`
free the memory within a storage, whoever refers to it, so both are made to raise an error.
"""

from __future__ import annotations

import ctypes
from typing import NoReturn

import torch

from halay._native import StorageHolder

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


def can_hold() -> bool:
    """If not, a call must be given a copy."""
    return _FLAG_OFFSET is not None


class _Refusal:
    """It stands where `share_memory_` looks for a lock before it moves a storage's memory."""

    def __enter__(self) -> NoReturn:
        raise RuntimeError("a call of Halay's has this tensor; wait for it before share_memory_()")

    def __exit__(self, *args: object) -> None:
        pass


HOLDER = StorageHolder(_FLAG_OFFSET, torch.storage._share_memory_map, _Refusal())
# While its result lives, the memory that a storage has now is neither freed nor moved.
hold = HOLDER.hold
