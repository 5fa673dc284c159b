"""Casting tensors to fewer bits for their way between ranks."""

from __future__ import annotations

from typing import Any, Protocol


class Compressor(Protocol):
    """What a `compression` argument has."""

    def compress(self, tensor: Any) -> tuple[Any, Any]:
        """The tensor to send, and what `decompress` needs to undo that."""

    def decompress(self, tensor: Any, ctx: Any) -> Any:
        """The result in the original form."""


class NoneCompressor:
    """Leaves a tensor as it is."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        return tensor, None

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tensor
