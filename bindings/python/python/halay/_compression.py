"""Casting or quantising tensors to fewer bits for their way between ranks."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any, Optional, Protocol

from halay._native import Residual

# The library's name for a compression, and a residual for each tensor or none.
Codec = Optional[tuple[str, list[Residual]]]


class Compressor(Protocol):
    """The methods that an object of your own needs in order to serve as a `compression`."""

    def compress(self, tensor: Any) -> tuple[Any, Any]:
        """Returns the tensor to send, and a context that `decompress` will be given."""

    def decompress(self, tensor: Any, ctx: Any) -> Any:
        """Returns the collective's result in the form that the original tensor had."""


class NoneCompressor:
    """`Compression.none`, which leaves a tensor as it is."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        """Returns the tensor, and no context."""
        return tensor, None

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        """Returns the tensor."""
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
    """The compressions of every framework. Each `Compression` adds `fp16`, a cast to float16.

    Every rank gets the same bytes, and so does every run. Types to which a compression does not
    apply travel as they are.

    **Casts** apply to float32 and float64, in any reduction and on one host too. The elements are
    combined in the narrow type.

    **Quantisation** applies to a sum or average of float32, bfloat16 or float16, in an allreduce or
    a reduce-scatter, and only to bytes that cross between hosts. The ranks of a host first add
    their tensors in float32. A tensor of up to 4,096 elements is not quantised.

    Each block of 64 elements is sent as whole multiples of one step. The step is the block's
    greatest magnitude divided by 127 for `int8`, or by 7 for `int4`. However many ranks there are,
    an allreduce quantises a value twice: on its way to the rank that sums it, and on the way back.
    A reduce-scatter quantises it once.

    **Error bounds.** For an element, take the greatest magnitude within 63 places of it on each
    rank, and let S be the sum of those. Apart from the rounding of the types themselves, and 2⁻¹²⁶
    for each host, the error in the element's sum is at most:

    | | `int8` | `int4` |
    |---|--:|--:|
    | without error feedback | S / 120 | S / 6.8 |
    | with error feedback, in one call | S / 40 | S / 2.2 |
    | with error feedback, in the total of any number of calls | S / 120 | S / 6.8 |

    The last row takes the greatest S of those calls. A block that is zero on all ranks stays zero.
    A block with an infinity, a NaN or a magnitude of 2¹²⁷ becomes all NaN on every rank that
    receives it, so a loss scaler skips that step everywhere.

    **Error feedback.** What quantisation drops from a tensor, its residual, is added in the
    tensor's next call. Named calls keep a residual for each name. `halay.torch.compress` and the
    optimizers keep one for each parameter. Ordered calls and calls with no name keep none.

    - The residual is kept when DDP rebuilds its buckets, and when a rank has joined. In a block
      with a value that is not finite, it stays as it was.
    - It adds at most one step to an element in each call, so the bounds hold when the loss scale
      changes. If most of it is over 4 steps, as after a drop by a factor of 16, it is cleared.
    - It is also cleared when the tensor's size changes, and when an elastic job changes its ranks
      or rolls back. Clearing loses at most one call's error. Checkpoints do not hold residuals.

    **Memory.** A residual takes 4 bytes for each element, shared among a host's ranks. Names that
    have been used only once get 256 MiB in all, and any further name starts its feedback in its
    second call. When new names need memory, a name gives up its residual if it has been unused for
    16 times its longest earlier pause. Named calls and ordered calls each also keep up to about 50
    MiB of scratch memory.
    """

    none = NoneCompressor
    """Sends tensors as they are. This is the default."""
    bf16 = BF16Compressor
    """Casts to bfloat16, which has the range of float32 and 8 significant bits."""
    int8 = Int8Compressor
    """Quantises to 8 bits between hosts."""
    int4 = Int4Compressor
    """Quantises to 4 bits between hosts."""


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
