"""The tensors that can travel, and their compression."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from halay._compression import Codec, Compressions

HOST = "/device:CPU:0"

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_TYPES = set(map(tf.as_dtype, ["bool", "float16", "bfloat16", "float32", "float64", *_INTEGERS]))


def as_tensor(value: Any) -> tf.Tensor:
    """A tensor of a type that can travel."""
    tensor = tf.convert_to_tensor(value)
    if tensor.dtype.base_dtype not in _TYPES:
        raise TypeError(
            f"a collective cannot take {tensor.dtype.name}; use bool, an integer or a float, or "
            "send it with broadcast_object or allgather_object"
        )
    # In a TF1 graph, this turns a reference to a variable into its value.
    return tensor if tensor.dtype in _TYPES else tf.identity(tensor)


class FP16Compressor:
    """`Compression.fp16`, which casts float32 and float64 tensors to float16 while they travel."""

    _codec: Codec = "fp16", []

    @staticmethod
    def compress(tensor: tf.Tensor) -> tuple[tf.Tensor, tf.DType]:
        """Returns the tensor in float16, and its original type."""
        is_wide = tensor.dtype in (tf.float32, tf.float64)
        return (tf.cast(tensor, tf.float16) if is_wide else tensor), tensor.dtype

    @staticmethod
    def decompress(tensor: tf.Tensor, ctx: tf.DType) -> tf.Tensor:
        """Casts the tensor back to the type `ctx`."""
        return tf.cast(tensor, ctx)


class Compression(Compressions):
    """The values for a `compression` argument. Its base class has the details."""

    fp16 = FP16Compressor
    """Casts to float16, which has 11 significant bits and no value above 65,504."""
