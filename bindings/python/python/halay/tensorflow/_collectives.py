"""The collectives on lists of dense tensors, with Horovod's gradients."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from halay import _job
from halay._arguments import check_has_rows, check_scattering_op
from halay._basics import Average, Sum
from halay._compression import Codec
from halay._eager import Scales
from halay._plans import UNSCALED
from halay._process_sets import ProcessSet, global_process_set
from halay.tensorflow._graphs import COLLECTIVE, as_written, perform
from halay.tensorflow._layout import place_in, rank_op, size_of
from halay.tensorflow._names import Call
from halay.tensorflow._tensors import as_tensor

Tensors = Sequence[tf.Tensor]


def allreduce(
    call: Call, values: Sequence[Any], op: int, scales: Scales, codec: Codec = None
) -> list[tf.Tensor]:
    return _same_shapes(call, values, op=op, scales=scales, codec=codec)


def broadcast(call: Call, values: Sequence[Any], root_rank: int) -> list[tf.Tensor]:
    return _same_shapes(call, values, root_rank=root_rank)


def allgather(call: Call, values: Sequence[Any]) -> list[tf.Tensor]:
    return _any_rows(call, values)[0] if len(values) else []


def alltoall(call: Call, value: Any, splits: Any) -> list[tf.Tensor]:
    """Returns the rows, and how many came from each member."""
    if splits is not None and not (splits := tf.convert_to_tensor(splits)).dtype.is_integer:
        raise ValueError(f"splits is {splits!r}; give a count of rows for each rank")
    (rows,), counts = _any_rows(call, [value], splits=splits)
    return [rows, counts]


def reducescatter(
    call: Call, values: Sequence[Any], op: int, scales: Scales, codec: Codec = None
) -> list[tf.Tensor]:
    check_scattering_op(op)
    return _any_rows(call, values, op=op, scales=scales, codec=codec)[0] if len(values) else []


def _same_shapes(call: Call, values: Sequence[Any], **how: Any) -> list[tf.Tensor]:
    tensors = list(map(as_tensor, values))
    results = perform(call, tensors, **how)[0] if tensors else []
    for result, tensor in zip(results, tensors):
        result.set_shape(tensor.shape)
    return results


def _any_rows(call: Call, values: Sequence[Any], **how: Any) -> tuple[list[tf.Tensor], tf.Tensor]:
    tensors = list(map(as_tensor, values))
    for tensor in tensors:
        if tensor.shape.rank is not None:
            check_has_rows(call.operation, tensor.shape)
    results, counts = perform(call, tensors, **how)
    for result, tensor in zip(results, tensors):
        result.set_shape(tf.TensorShape([None]).concatenate(tensor.shape[1:]))
    counts.set_shape([None])
    return results, counts


@as_written
def _gradient(operation: Any, *gradients: Any) -> list[Any]:
    """It needs nothing but the operation, which may have been loaded from a file."""
    plan = json.loads(operation.get_attr("plan"))
    (caller, _, *inputs), (*results, counts) = operation.inputs, operation.outputs
    forward = Call(plan["operation"], plan["name"], _find_set(plan["ranks"]), caller=caller)
    places = [place for place, each in enumerate(inputs) if each.dtype.is_floating]
    # Another rank may have a gradient where this one has none.
    given = [tf.zeros_like(results[n]) if gradients[n] is None else gradients[n] for n in places]
    found = dict(zip(places, _backward(forward, plan, given, inputs, places, counts)))
    return [None, None, *map(found.get, range(len(inputs)))]


def _backward(
    call: Call,
    plan: dict[str, Any],
    gradients: Tensors,
    inputs: Tensors,
    places: list[int],
    counts: tf.Tensor,
) -> Tensors:
    """`gradients` are those of the results at `places`."""
    scales = float(plan["scales"][0]), float(plan["scales"][1])
    if not gradients:
        return []
    if call.operation == "allreduce":
        codec: Codec = plan["compression"] and (plan["compression"], [])
        return allreduce(call.backward("allreduce"), gradients, plan["op"], scales, codec)
    if call.operation == "reducescatter":
        members = size_of(call.process_set) if plan["op"] == Sum else 1
        factor = tf.cast(members, tf.float64) * (scales[0] * scales[1])
        wholes = allgather(call.backward("allgather"), gradients)
        return [whole * tf.cast(factor, whole.dtype) for whole in wholes]
    if call.operation == "alltoall":
        returned, _ = alltoall(call.backward("alltoall"), gradients[0], counts)
        unsent = tf.zeros_like(inputs[0][tf.shape(returned)[0] :], returned.dtype)
        return [tf.concat([returned, unsent], 0)]
    means = allreduce(call.backward("allreduce"), gradients, Average, UNSCALED)
    if call.operation == "broadcast":
        is_root = tf.equal(rank_op(), plan["root_rank"])
        return [tf.where(is_root, mean, tf.zeros_like(mean)) for mean in means]
    before = tf.reshape(counts, [len(inputs), -1])[:, : place_in(call.process_set)]
    starts = tf.reduce_sum(before, axis=1)
    return [mean[starts[n] : starts[n] + tf.shape(inputs[n])[0]] for mean, n in zip(means, places)]


def _find_set(ranks: list[int] | None) -> ProcessSet:
    known = [global_process_set, *(_job.running.sets.values() if _job.running else ())]
    return next((each for each in known if each._key() == ranks), None) or ProcessSet(ranks)


tf.RegisterGradient(COLLECTIVE)(_gradient)
tf.no_gradient("HalayQuery")
