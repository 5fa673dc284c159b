"""The collectives on lists of dense tensors, with Horovod's gradients.

A kernel looks up its process set each time it runs, so a graph outlives a change of ranks.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from halay import _exchanges
from halay._arguments import check_has_rows, check_scattering_op
from halay._basics import Average, Sum
from halay._compression import Codec
from halay._eager import Scales
from halay._process_sets import ProcessSet, channel_of
from halay.tensorflow._graphs import perform, read
from halay.tensorflow._matching import NamedKernel, matched
from halay.tensorflow._names import Call
from halay.tensorflow._tensors import as_tensor, framework

Tensors = Sequence[tf.Tensor]
UNSCALED = (1.0, 1.0)


def allreduce(
    call: Call, values: Sequence[Any], op: int, scales: Scales, codec: Codec = None
) -> list[tf.Tensor]:
    def kernel(name: str | None, tensors: Tensors) -> Any:
        process_set = call.process_set
        return framework.allreduce(
            tensors, name, op, scales, process_set, in_place=False, codec=codec
        ).wait()

    def backward(gradients: Tensors, _: Tensors) -> Tensors:
        return allreduce(
            call.backward("allreduce"), gradients, op, scales, codec and (codec[0], [])
        )

    inputs = list(map(as_tensor, values))
    return _differentiable(call, kernel, backward, inputs, _same_shape)


def allgather(call: Call, values: Sequence[Any]) -> list[tf.Tensor]:
    def kernel(name: str | None, tensors: Tensors) -> Tensors:
        operation = framework.allgather(tensors, name, call.process_set)
        outputs, place = operation.handle.wait(), channel_of(call.process_set).group.rank
        starts = [sum(output.rows[:place]) for output in outputs]
        return [*operation.finish(outputs), tf.constant(starts, tf.int64)]

    def backward(gradients: Tensors, results: Tensors) -> Tensors:
        means = allreduce(call.backward("allreduce"), gradients[:-1], Average, UNSCALED)
        starts = tf.unstack(results[-1], len(inputs))
        return [
            mean[start : start + tf.shape(tensor, tf.int64)[0]]
            for mean, start, tensor in zip(means, starts, inputs)
        ]

    inputs = _with_rows(call, values)
    return _differentiable(call, kernel, backward, inputs, _any_rows, extra=tf.int64)[:-1]


def broadcast(call: Call, values: Sequence[Any], root_rank: int) -> list[tf.Tensor]:
    def kernel(name: str | None, tensors: Tensors) -> Tensors:
        channel = channel_of(call.process_set)
        results, handles = [], []
        for index, tensor in enumerate(tensors):
            own_name = f"{name}.{index}" if name is not None and tensors[1:] else name
            with channel.call("broadcast", own_name) as each:
                root = channel.root(root_rank)
                results.append(framework.own(tensor, keep_values=channel.group.rank == root))
                handles.append(channel.group.broadcast(each, framework.lend(results[-1]), root))
        for handle in handles:
            handle.wait()
        return results

    def is_root() -> int:
        channel = channel_of(call.process_set)
        return int(channel.group.rank == channel.root(root_rank))

    def backward(gradients: Tensors, _: Tensors) -> Tensors:
        means = allreduce(call.backward("allreduce"), gradients, Average, UNSCALED)
        keep = read("broadcast", is_root) > 0
        return [tf.where(keep, mean, tf.zeros_like(mean)) for mean in means]

    return _differentiable(call, kernel, backward, list(map(as_tensor, values)), _same_shape)


def alltoall(call: Call, value: Any, splits: Any) -> list[tf.Tensor]:
    """Returns the rows, and how many came from each member."""

    def kernel(name: str | None, tensors: Tensors) -> Any:
        sizes = None if splits is None else tensors[1].numpy()
        return framework.alltoall(tensors[0], sizes, name, call.process_set).wait()

    def backward(gradients: Tensors, results: Tensors) -> Tensors:
        returned, _ = alltoall(call.backward("alltoall"), gradients[0], results[1])
        unsent = tf.zeros_like(tensor[tf.shape(returned)[0] :], returned.dtype)
        return [tf.concat([returned, unsent], 0), None][: len(inputs)]

    (tensor,) = _with_rows(call, [value])
    inputs = [tensor] if splits is None else [tensor, as_tensor(splits)]
    return _differentiable(
        call, kernel, backward, inputs, lambda _: _any_rows([tensor]), extra=tf.int32
    )


def reducescatter(
    call: Call, values: Sequence[Any], op: int, scales: Scales, codec: Codec = None
) -> list[tf.Tensor]:
    def kernel(name: str | None, tensors: Tensors) -> Any:
        return framework.reducescatter(tensors, name, op, scales, call.process_set, codec).wait()

    def backward(gradients: Tensors, _: Tensors) -> Tensors:
        members = size_of(call.process_set) if op == Sum else 1
        factor = tf.cast(members, tf.float64) * (scales[0] * scales[1])
        wholes = allgather(call.backward("allgather"), gradients)
        return [whole * tf.cast(factor, whole.dtype) for whole in wholes]

    check_scattering_op(op)
    return _differentiable(call, kernel, backward, _with_rows(call, values), _any_rows)


def join(call: Call) -> tf.Tensor:
    def kernel(_: Tensors) -> Tensors:
        return [tf.constant(_exchanges.join(), tf.int32)]

    if tf.executing_eagerly():
        return kernel([])[0]
    return perform(call, kernel, [tf.constant(0)], [tf.TensorSpec([], tf.int32)])[0]


def size_of(process_set: ProcessSet) -> tf.Tensor:
    """The number of members when the graph runs."""
    return read("size_op", lambda: channel_of(process_set).size)


def _differentiable(
    call: Call,
    kernel: NamedKernel,
    backward: Callable[[Tensors, Tensors], Tensors],
    inputs: Tensors,
    describe: Callable[[Tensors], list[tf.TensorSpec]],
    extra: tf.DType | None = None,
) -> list[tf.Tensor]:
    """`backward` takes the results' gradients, and the results. `extra` is a last result's type."""

    def forward(*tensors: tf.Tensor) -> tuple[Tensors, object]:
        if tf.executing_eagerly():
            results = list(kernel(call.name, tensors))
        else:
            extras = [] if extra is None else [tf.TensorSpec([None], extra)]
            results = perform(
                call, matched(call, kernel), [call.caller, *tensors], describe(tensors) + extras
            )

        def gradient(*gradients: Any) -> Tensors:
            pairs = zip(gradients, results)
            return backward([tf.zeros_like(r) if g is None else g for g, r in pairs], results)

        return results, gradient

    return list(tf.custom_gradient(forward)(*inputs)) if inputs else []


def _with_rows(call: Call, values: Sequence[Any]) -> list[tf.Tensor]:
    tensors = list(map(as_tensor, values))
    for tensor in tensors:
        if tensor.shape.rank is not None:
            check_has_rows(call.operation, tensor.shape)
    return tensors


def _same_shape(tensors: Tensors) -> list[tf.TensorSpec]:
    return [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors]


def _any_rows(tensors: Tensors) -> list[tf.TensorSpec]:
    rows = tf.TensorShape([None])
    return [tf.TensorSpec(rows.concatenate(tensor.shape[1:]), tensor.dtype) for tensor in tensors]
