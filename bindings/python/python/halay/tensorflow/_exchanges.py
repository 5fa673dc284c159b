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
    """Returns all members' tensors, concatenated along the first dimension in rank order.

    Members may have different numbers of rows.
    """
    return grouped_allgather([tensor], name, ignore_name_scope, process_set)[0]


@as_written
@noting_refusals
def grouped_allgather(
    tensors: Sequence[Any],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> list[tf.Tensor]:
    """Does an `allgather` of each tensor in one call, and returns a list of the results."""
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
    """Returns a copy of the tensor of `root_rank`, a global rank even in a process set."""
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
    """Assigns to variables the values that they have on `root_rank`, and returns those values."""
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
    """Assigns to variables the values that they have on `root_rank`.

    In a graph it returns the operation that does so, and in eager code None.
    """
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
    """Sends `splits[j]` rows to member j, and returns the rows received, in rank order.

    Without `splits`, every member is sent the same number of rows. With `splits`, the result is a
    pair: the rows, and how many came from each member.
    """
    call = new_call("alltoall", name, process_set, ignore_name_scope)
    rows, counts = _collectives.alltoall(call, tensor, splits)
    return rows if splits is None else (rows, counts)


@as_written
@noting_refusals
def join() -> tf.Tensor:
    """Waits until all ranks have run out of data and called it, and returns the last rank to do so.

    Meanwhile the other ranks' allreduces go on without this rank's part.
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
    """Returns a function of one object, which calls `broadcast_object` with these arguments."""
    return partial(broadcast_object, root_rank=root_rank, name=name, process_set=process_set)


def allgather_object(
    obj: T,
    session: object = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[T]:
    """Returns every member's `obj`, in rank order, at once and with no graph or session."""
    return _objects.allgather_object(obj, name, process_set)
