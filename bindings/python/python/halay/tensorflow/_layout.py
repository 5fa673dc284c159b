"""Ranks and sizes as tensors, which a graph reads each time it runs. Elastic jobs need them."""

from __future__ import annotations

import tensorflow as tf

from halay import _basics, _job
from halay.tensorflow._graphs import as_written, read

PROCESS_SET_ERROR_INIT = -1
PROCESS_SET_ERROR_UNKNOWN_SET = -2


@as_written
def size_op(process_set_id: int = 0, name: str | None = None) -> tf.Tensor:
    """The number of ranks in a process set: by default, of all."""

    def size() -> int:
        process_set = _job.current().sets.get(process_set_id)
        if process_set is None:
            raise ValueError(f"no process set has the id {process_set_id}; register it first")
        return len(process_set.ranks or ())

    return read("size_op", size, name)


@as_written
def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> tf.Tensor:
    """1 on a member and 0 elsewhere, or one of the `PROCESS_SET_ERROR` numbers."""

    def included() -> int:
        if _job.running is None:
            return PROCESS_SET_ERROR_INIT
        process_set = _job.running.sets.get(process_set_id)
        if process_set is None:
            return PROCESS_SET_ERROR_UNKNOWN_SET
        return 1 if process_set.included() else 0

    return read("process_set_included_op", included, name)


@as_written
def rank_op(name: str | None = None) -> tf.Tensor:
    """`rank` as a tensor."""
    return read("rank_op", _basics.rank, name)


@as_written
def local_rank_op(name: str | None = None) -> tf.Tensor:
    """`local_rank` as a tensor."""
    return read("local_rank_op", _basics.local_rank, name)


@as_written
def local_size_op(name: str | None = None) -> tf.Tensor:
    """`local_size` as a tensor."""
    return read("local_size_op", _basics.local_size, name)
