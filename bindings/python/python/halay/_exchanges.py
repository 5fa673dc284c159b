"""Horovod's signatures for the collectives that move data and do not combine it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Generic

from halay import _job
from halay._eager import Framework, T, issue
from halay._process_sets import ProcessSet, channel_of, global_process_set


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Returns once every member of the process set has called it.

    It also waits for the GPU to finish the calls that the program has already waited for. It does
    not wait for other calls that are in flight.
    """
    group = channel_of(process_set).group
    group.barrier("barrier").wait()
    group.wait_for_gpu()


def join(device: int = -1) -> int:
    """Waits until all ranks have run out of data and called it, and returns the last rank to do so.

    Meanwhile the other ranks' allreduces go on without this rank's part, in every process set. An
    average still divides by the whole size. This rank gets no results, so afterwards broadcast the
    weights from the rank that is returned. `device` has no effect.
    """
    last = channel_of(global_process_set).group.join()
    # Those that joined early made fewer calls.
    for process_set in _job.current().sets.values():
        if process_set.included():
            channel_of(process_set).count_anew()
    return last


class Exchanges(Generic[T]):
    """A framework's module exports these methods as its functions."""

    def __init__(self, framework: Framework[T]) -> None:
        self._framework = framework

    def allgather(
        self,
        tensor: T,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """Returns all members' tensors, concatenated along the first dimension in rank order.

        Members may have different numbers of rows.
        """
        result: T = self._framework.allgather([tensor], name, process_set).wait()[0]
        return result

    def allgather_async(
        self,
        tensor: T,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Starts an `allgather`, and returns a handle for `synchronize`."""
        return issue(self._framework.allgather([tensor], name, process_set).only())

    def grouped_allgather(
        self,
        tensors: Sequence[T],
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> list[T]:
        """Does an `allgather` of each tensor in one call, and returns a list of the results."""
        return list(self._framework.allgather(tensors, name, process_set).wait())

    def grouped_allgather_async(
        self,
        tensors: Sequence[T],
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Starts a `grouped_allgather`, and returns a handle for `synchronize`."""
        return issue(self._framework.allgather(tensors, name, process_set))

    def broadcast(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """Returns a copy of the tensor of `root_rank`, a global rank even in a process set."""
        operation = self._framework.broadcast(tensor, root_rank, name, process_set, in_place=False)
        result: T = operation.wait()
        return result

    def broadcast_(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """Does a `broadcast` in place, and returns `tensor`."""
        operation = self._framework.broadcast(tensor, root_rank, name, process_set, in_place=True)
        operation.wait()
        return tensor

    def broadcast_async(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Starts a `broadcast`, and returns a handle for `synchronize`."""
        operation = self._framework.broadcast(tensor, root_rank, name, process_set, in_place=False)
        return issue(operation)

    def broadcast_async_(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Starts a `broadcast` in place, and returns a handle for `synchronize`."""
        operation = self._framework.broadcast(tensor, root_rank, name, process_set, in_place=True)
        return issue(operation)

    def alltoall(
        self,
        tensor: T,
        splits: Sequence[int] | T | None = None,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> Any:
        """Sends `splits[j]` rows to member j, and returns the rows received, in rank order.

        Without `splits`, every member is sent the same number of rows. With `splits`, the result is
        a pair: the rows, and how many came from each member.
        """
        rows, counts = self._framework.alltoall(tensor, splits, name, process_set).wait()
        return rows if splits is None else (rows, counts)

    def alltoall_async(
        self,
        tensor: T,
        splits: Sequence[int] | T | None = None,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Starts an `alltoall`, and returns a handle. Its result is always the rows and counts."""
        return issue(self._framework.alltoall(tensor, splits, name, process_set))
