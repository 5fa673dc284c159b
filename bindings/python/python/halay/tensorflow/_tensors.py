"""TensorFlow's eager tensors as plain memory."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from halay._compression import Codec, Compressions
from halay._eager import Framework
from halay._native import Output
from halay.tensorflow._memory import aligned_array

HOST = "/device:CPU:0"

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
# NumPy's type for each. It has no bfloat16 that DLPack takes.
_STORAGE = {
    tf.bfloat16: np.dtype("int16"),
    **{
        tf.as_dtype(name): np.dtype(name)
        for name in ("bool", "float16", "float32", "float64", *_INTEGERS)
    },
}
_to_dlpack, _from_dlpack = tf.experimental.dlpack.to_dlpack, tf.experimental.dlpack.from_dlpack


def as_tensor(value: Any) -> tf.Tensor:
    """A tensor of a type that can travel."""
    tensor = tf.convert_to_tensor(value)
    if tensor.dtype.base_dtype not in _STORAGE:
        raise TypeError(
            f"a collective cannot take {tensor.dtype.name}; use bool, an integer or a float, or "
            "send it with broadcast_object or allgather_object"
        )
    # In a TF1 graph, this turns a reference to a variable into its value.
    return tensor if tensor.dtype in _STORAGE else tf.identity(tensor)


class _TensorFlow(Framework[tf.Tensor]):
    """Tensors may share their memory, so the only ones written to are those made here."""

    def dense(self, tensor: tf.Tensor, *, to_write: bool = False) -> tf.Tensor:
        if tensor.backing_device.endswith(HOST):
            return tensor
        with tf.device(HOST):
            return tf.identity(tensor)

    def lend(self, tensor: tf.Tensor) -> object:
        return _to_dlpack(tensor)

    def empty_like(self, tensor: tf.Tensor) -> tf.Tensor:
        dtype = tensor.dtype
        return _wrap(aligned_array(tensor.shape.as_list(), _STORAGE[dtype]), dtype)

    def assign(self, target: tf.Tensor, source: tf.Tensor) -> None:
        raise NotImplementedError("a tensor cannot be overwritten")

    def adopt(self, output: Output | NDArray[Any], like: tf.Tensor) -> tf.Tensor:
        source = np.asarray(output).view(_STORAGE[like.dtype])
        array = aligned_array(source.shape, source.dtype)
        array[...] = source
        return _wrap(array, like.dtype)

    def counts(self, rows: list[int]) -> tf.Tensor:
        return tf.constant(rows, tf.int32)

    def own(self, tensor: tf.Tensor, *, keep_values: bool) -> tf.Tensor:
        """A tensor like this one, which may be written to."""
        return self.adopt(np.asarray(tensor), tensor) if keep_values else self.empty_like(tensor)


framework = _TensorFlow()


def _wrap(array: NDArray[Any], dtype: tf.DType) -> tf.Tensor:
    if array.size and dtype is not tf.bfloat16:
        return _from_dlpack(array.__dlpack__())
    with tf.device(HOST):
        if array.size:
            return tf.bitcast(_from_dlpack(array.__dlpack__()), dtype)
        return tf.zeros(array.shape, dtype)


class FP16Compressor:
    _codec: Codec = "fp16", []

    @staticmethod
    def compress(tensor: tf.Tensor) -> tuple[tf.Tensor, tf.DType]:
        is_wide = tensor.dtype in (tf.float32, tf.float64)
        return (tf.cast(tensor, tf.float16) if is_wide else tensor), tensor.dtype

    @staticmethod
    def decompress(tensor: tf.Tensor, ctx: tf.DType) -> tf.Tensor:
        return tf.cast(tensor, ctx)


class Compression(Compressions):
    """How tensors travel: `none`, cast by `fp16` or `bf16`, or quantised by `int8` or `int4`."""

    fp16 = FP16Compressor
