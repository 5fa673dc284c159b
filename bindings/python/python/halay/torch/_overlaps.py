"""Finding tensors that share memory, which calls in flight must not."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

import torch
from torch import Tensor

Key = TypeVar("Key")


def overlapping(tensors: Iterable[tuple[Key, Tensor | None]]) -> set[Key]:
    """The keys of those that share memory with another, counting the gaps between elements."""
    spans = [
        (tensor.data_ptr(), _extent(tensor), key)
        for key, tensor in tensors
        if tensor is not None and tensor.layout is torch.strided
    ]
    found: set[Key] = set()
    furthest: tuple[int, Key] | None = None
    for start, length, key in sorted(spans, key=lambda span: span[0]):
        if length and furthest is not None and start < furthest[0]:
            found.update((key, furthest[1]))
        if furthest is None or start + length > furthest[0]:
            furthest = start + length, key
    return found


def _extent(tensor: Tensor) -> int:
    if tensor.is_contiguous():
        return int(tensor.nbytes)
    last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride()))
    return int((last + 1) * tensor.element_size())
