"""Horovod's signatures for the collectives that move data and do not combine it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

import tensorflow as tf

from halay import _objects
from halay._process_sets import ProcessSet, global_process_set
from halay.tensorflow import _collectives
from halay.tensorflow._graphs import as_written
from halay.tensorflow._layout import read
from halay.tensorflow._names import new_call, noting_refusals

T = TypeVar("T")


@as_written
def allgather(
    tensor: Any,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> tf.Tensor:
    """Returns the rows of all members, in rank order, however many each has."""
    return grouped_allgather([tensor], name, ignore_name_scope, process_set)[0]


@as_written
@noting_refusals
def grouped_allgather(
    tensors: Sequence[Any],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> list[tf.Tensor]:
    """An `allgather` of each tensor, as one call."""
    call = new_call("allgather", name, process_set, ignore_name_scope)
    return _collectives.allgather(call, tensors)


@as_written
@noting_refusals
def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> tf.Tensor:
    """Returns a copy of the tensor of `root_rank`, which is a global rank."""
    call = new_call("broadcast", name, process_set, ignore_name_scope)
    return _collectives.broadcast(call, [tensor], root_rank)[0]


@as_written
@noting_refusals
def broadcast_(
    variables: Iterable[Any],
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[tf.Tensor]:
    """Gives variables the values that they have on `root_rank`, and returns those."""
    variables = list(variables)
    call = new_call("broadcast", name, process_set)
    values = _collectives.broadcast(call, variables, root_rank)
    # Keras's own `assign` returns nothing that a session could run.
    natives = [each if isinstance(each, tf.Variable) else each.value for each in variables]
    return [tf.identity(native.assign(value)) for native, value in zip(natives, values)]


@as_written
def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    inplace: bool = False,
) -> tf.Operation | None:
    """A `broadcast_` that, in a graph, returns one operation to run."""
    values = broadcast_(variables, root_rank, process_set=process_set)
    return None if tf.executing_eagerly() else tf.group(values)


@as_written
@noting_refusals
def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Deals `splits[j]` rows to member j, or as many to each, and returns those received.

    With `splits`, it also returns how many came from each member.
    """
    call = new_call("alltoall", name, process_set, ignore_name_scope)
    rows, counts = _collectives.alltoall(call, tensor, splits)
    return rows if splits is None else (rows, counts)


@as_written
@noting_refusals
def join() -> tf.Tensor:
    """Says that this rank has run out of data, and returns once all have, with the last one.

    Meanwhile the others' allreduces go on without this rank's part.
    """
    return read("join", call=new_call("join", None, global_process_set))


def broadcast_object(
    obj: T,
    root_rank: int = 0,
    session: object = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> T:
    """Returns the `obj` of `root_rank`, at once and with no graph or session."""
    return _objects.broadcast_object(obj, root_rank, name, process_set)


def broadcast_object_fn(
    root_rank: int = 0,
    session: object = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Callable[[Any], Any]:
    """A `broadcast_object` that only lacks its object."""
    return partial(broadcast_object, root_rank=root_rank, name=name, process_set=process_set)


def allgather_object(
    obj: T,
    session: object = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[T]:
    """Returns every member's `obj`, in rank order, at once and with no graph or session."""
    return _objects.allgather_object(obj, name, process_set)
