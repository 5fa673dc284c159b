"""Ranks and sizes as tensors, which a graph reads each time it runs. Elastic jobs need them."""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf

from halay import _basics, _exchanges, _job
from halay._process_sets import ProcessSet, global_process_set
from halay.tensorflow._graphs import as_written, query
from halay.tensorflow._names import Call

PROCESS_SET_ERROR_INIT = -1
"""What `process_set_included_op` gives before `init`."""
PROCESS_SET_ERROR_UNKNOWN_SET = -2
"""What `process_set_included_op` gives for an id that no process set has."""


@as_written
def size_op(process_set_id: int = 0, name: str | None = None) -> tf.Tensor:
    """Returns a process set's size, by default the job's, as a tensor that is read on each run."""
    return read(f"size_op {process_set_id:d}", name)


@as_written
def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> tf.Tensor:
    """Returns a tensor of 1 on a member of the set, 0 elsewhere, or a `PROCESS_SET_ERROR` value."""
    return read(f"process_set_included_op {process_set_id:d}", name)


@as_written
def rank_op(name: str | None = None) -> tf.Tensor:
    """Returns `rank()` as a tensor that a graph reads on each run, as elastic jobs need."""
    return read("rank_op", name)


@as_written
def local_rank_op(name: str | None = None) -> tf.Tensor:
    """Returns `local_rank()` as a tensor that a graph reads on each run."""
    return read("local_rank_op", name)


@as_written
def local_size_op(name: str | None = None) -> tf.Tensor:
    """Returns `local_size()` as a tensor that a graph reads on each run."""
    return read("local_size_op", name)


def size_of(process_set: ProcessSet) -> tf.Tensor:
    is_global = process_set is global_process_set
    return size_op() if is_global else tf.constant(len(process_set.ranks or ()))


def place_in(process_set: ProcessSet) -> tf.Tensor:
    if process_set is global_process_set:
        return rank_op()
    return tf.reduce_sum(tf.cast(tf.less(process_set.ranks, rank_op()), tf.int32))


def read(question: str, name: str | None = None, call: Call | None = None) -> tf.Tensor:
    if tf.executing_eagerly():
        return tf.constant(answer(question.encode()), tf.int32)
    return query(question, name, call)


def answer(question: bytes) -> int:
    """A question is a name and its numbers. Saved graphs hold them."""
    what, *numbers = question.decode().split()
    return _ANSWERS[what](*map(int, numbers))


def _size(process_set_id: int) -> int:
    process_set = _job.current().sets.get(process_set_id)
    if process_set is None:
        raise ValueError(f"no process set has the id {process_set_id}; register it first")
    return len(process_set.ranks or ())


def _included(process_set_id: int) -> int:
    if _job.running is None:
        return PROCESS_SET_ERROR_INIT
    process_set = _job.running.sets.get(process_set_id)
    if process_set is None:
        return PROCESS_SET_ERROR_UNKNOWN_SET
    return 1 if process_set.included() else 0


_ANSWERS: dict[str, Callable[..., int]] = {
    "size_op": _size,
    "process_set_included_op": _included,
    "rank_op": _basics.rank,
    "local_rank_op": _basics.local_rank,
    "local_size_op": _basics.local_size,
    "join": _exchanges.join,
}
