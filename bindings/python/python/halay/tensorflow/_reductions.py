"""Horovod's signatures for allreduce and reduce-scatter."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from halay._arguments import choose_op
from halay._basics import Average, Sum
from halay._compression import Codec, Compressor, NoneCompressor, codec_of
from halay._eager import Scales
from halay._plans import UNSCALED
from halay._process_sets import ProcessSet, global_process_set
from halay.tensorflow import _collectives
from halay.tensorflow._graphs import as_written
from halay.tensorflow._layout import size_of
from halay.tensorflow._names import Call, new_call, noting_refusals
from halay.tensorflow._tensors import as_tensor


@as_written
@noting_refusals
def allreduce(
    tensor: Any,
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = NoneCompressor,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
) -> Any:
    """Returns the element-wise combination of all members' tensors: by default, their average.

    The arguments mean what they do in `halay.numpy.allreduce`. `IndexedSlices` are gathered
    instead, which amounts to their sum or average. They take only `Sum` or `Average`, with no scale
    factors, and the average of integer slices is a float.
    """
    op, scales = choose_op(op, average), (prescale_factor, postscale_factor)
    call = new_call("allreduce", name, process_set, ignore_name_scope)
    return combine(call, [tensor], op, scales, compression)[0]


@as_written
@noting_refusals
def grouped_allreduce(
    tensors: Sequence[Any],
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = NoneCompressor,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    name: str | None = None,
) -> list[Any]:
    """Does an `allreduce` of each tensor in one call, and returns a list of the results."""
    op, scales = choose_op(op, average), (prescale_factor, postscale_factor)
    call = new_call("allreduce", name, process_set, ignore_name_scope)
    return combine(call, list(tensors), op, scales, compression)


@as_written
@noting_refusals
def reducescatter(
    tensor: Any,
    device_dense: str = "",
    compression: Compressor = NoneCompressor,
    op: int = Average,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> tf.Tensor:
    """Combines all members' tensors as `allreduce` does, and returns this member's rows.

    The rows are split in rank order. If they do not divide evenly, the first members get one more
    each.
    """
    call = new_call("reducescatter", name, process_set, ignore_name_scope)
    scales = (prescale_factor, postscale_factor)
    return _compressed(_collectives.reducescatter, call, [tensor], op, scales, compression)[0]


@as_written
@noting_refusals
def grouped_reducescatter(
    tensors: Sequence[Any],
    device_dense: str = "",
    compression: Compressor = NoneCompressor,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[tf.Tensor]:
    """Does a `reducescatter` of each tensor in one call, and returns a list of the results."""
    call = new_call("reducescatter", None, process_set)
    scales = (prescale_factor, postscale_factor)
    return _compressed(_collectives.reducescatter, call, tensors, op, scales, compression)


def combine(
    call: Call, values: Sequence[Any], op: int, scales: Scales, compression: Compressor
) -> list[Any]:
    """An allreduce of tensors and `IndexedSlices`."""
    sparse = [value for value in values if isinstance(value, tf.IndexedSlices)]
    dense = [value for value in values if not isinstance(value, tf.IndexedSlices)]
    if sparse and (op not in (Sum, Average) or scales != UNSCALED):
        raise NotImplementedError(
            "an allreduce of IndexedSlices takes Sum or Average and no scale factors; make them "
            "dense with tf.convert_to_tensor or sparse_as_dense=True"
        )
    reduced = iter(_compressed(_collectives.allreduce, call, dense, op, scales, compression))
    gathered = iter(_gather_slices(call, sparse, op) if sparse else ())
    return [next(gathered if isinstance(value, tf.IndexedSlices) else reduced) for value in values]


def divided(value: Any, count: tf.Tensor) -> Any:
    """A tensor or `IndexedSlices` over a number. Integers become floats."""
    if isinstance(value, tf.IndexedSlices):
        return tf.IndexedSlices(divided(value.values, count), value.indices, value.dense_shape)
    return value / tf.cast(count, value.dtype)


def _gather_slices(call: Call, slices: Sequence[tf.IndexedSlices], op: int) -> list[Any]:
    parts = [part for each in slices for part in (each.values, each.indices)]
    name = call.name and f"{call.name}.slices"
    parts = _collectives.allgather(replace(call, operation="allgather", name=name), parts)
    sums = [
        tf.IndexedSlices(values, indices, each.dense_shape)
        for values, indices, each in zip(parts[::2], parts[1::2], slices)
    ]
    if op == Sum:
        return sums
    size = size_of(call.process_set)
    return [divided(each, size) for each in sums]


def _compressed(
    collective: Callable[[Call, Sequence[Any], int, Scales, Codec], list[tf.Tensor]],
    call: Call,
    values: Sequence[Any],
    op: int,
    scales: Scales,
    compression: Compressor,
) -> list[tf.Tensor]:
    compression, codec = codec_of(compression)
    if compression is NoneCompressor:
        return collective(call, values, op, scales, codec)
    packed = [compression.compress(as_tensor(value)) for value in values]
    results = collective(call, [tensor for tensor, _ in packed], op, scales, None)
    return [compression.decompress(result, ctx) for result, (_, ctx) in zip(results, packed)]
