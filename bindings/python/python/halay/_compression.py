"""Casting or quantising tensors to fewer bits for their way between ranks."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any, Optional, Protocol

from halay._native import Residual

# The library's name for a compression, and a residual for each tensor or none.
Codec = Optional[tuple[str, list[Residual]]]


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


class BF16Compressor(NoneCompressor):
    """Halay casts float32 and float64 to bfloat16 for their way."""

    _codec: Codec = "bf16", []


class Int8Compressor(NoneCompressor):
    """Halay quantises floats to 8 bits between hosts, with error feedback."""

    _codec: Codec = "int8", []


class Int4Compressor(NoneCompressor):
    """Halay quantises floats to 4 bits between hosts, with error feedback."""

    _codec: Codec = "int4", []


class Compressions:
    """What every framework's `Compression` has. Each adds `fp16`, with Horovod's methods."""

    none = NoneCompressor
    bf16 = BF16Compressor
    int8 = Int8Compressor
    int4 = Int4Compressor


class _WithFeedback(NoneCompressor):
    def __init__(self, codec: Codec) -> None:
        self._codec = codec


_residuals: dict[int, Residual] = {}


def codec_of(compression: Compressor) -> tuple[Compressor, Codec]:
    """What Python does to a tensor, and what the library does. A subclass is the program's own."""
    codec = getattr(compression, "__dict__", {}).get("_codec")
    return (compression, None) if codec is None else (NoneCompressor, codec)


def own_codec(compression: Compressor) -> Codec:
    """For a call that has no time at which to decompress."""
    rest, codec = codec_of(compression)
    if rest is not NoneCompressor:
        raise ValueError(
            f"compression is {compression!r}; give one of Halay's own, such as Compression.int8"
        )
    return codec


def with_feedback(compression: Compressor, variables: Iterable[object]) -> Compressor:
    """For a call with no name on the gradients of `variables`, which keep the residuals."""
    if compression is not Int8Compressor and compression is not Int4Compressor:
        return compression
    codec = codec_of(compression)[1]
    return _WithFeedback(codec and (codec[0], list(map(_residual_of, variables))))


def for_one(compression: Compressor, place: int) -> Compressor:
    """For a call on only one of the gradients that `with_feedback` was told of."""
    codec = compression._codec if isinstance(compression, _WithFeedback) else None
    return compression if codec is None else _WithFeedback((codec[0], [codec[1][place]]))


def _residual_of(variable: object) -> Residual:
    # Tensors compare by their elements, so they cannot be keys.
    if id(variable) not in _residuals:
        weakref.finalize(variable, _residuals.pop, id(variable))
        _residuals[id(variable)] = Residual()
    return _residuals[id(variable)]
