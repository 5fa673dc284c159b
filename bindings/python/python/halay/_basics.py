"""What every framework's module has, whatever its tensors are. Each imports all of it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import Any

from halay import _job
from halay._process_sets import ProcessSet, channel_of, global_process_set
from halay.exceptions import HalayError, HorovodInternalError

__all__ = [
    "Adasum",
    "Average",
    "BitAnd",
    "BitOr",
    "BitXor",
    "HalayError",
    "HorovodInternalError",
    "Max",
    "Min",
    "ProcessSet",
    "Product",
    "Sum",
    "add_process_set",
    "ccl_built",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "global_process_set",
    "gloo_built",
    "gloo_enabled",
    "init",
    "is_homogeneous",
    "is_initialized",
    "local_rank",
    "local_size",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "rank",
    "remove_process_set",
    "rocm_built",
    "shutdown",
    "size",
    "start_timeline",
    "stop_timeline",
]

Average = 0
"""The `op` for the sum divided by the number of ranks. It truncates integers, and refuses bools."""
Sum = 1
"""The `op` for the sum. The sum of bools is whether any is true."""
Adasum = 2
"""The `op` for adaptive summation, which adds orthogonal tensors and averages parallel ones."""
Min = 3
"""The `op` for the least value of each element."""
Max = 4
"""The `op` for the greatest value of each element."""
Product = 5
"""The `op` for the product."""
BitAnd = 6
"""The `op` for the bitwise AND of integers or bools."""
BitOr = 7
"""The `op` for the bitwise OR of integers or bools."""
BitXor = 8
"""The `op` for the bitwise XOR of integers or bools."""


def init(
    comm: Sequence[int] | Any = None, process_sets: Sequence[ProcessSet] | str | None = None
) -> None:
    """Joins the job, and returns once every rank has. With no launcher, this is rank 0 of 1.

    `comm` makes some of the launcher's ranks the whole job for this process. It is a list of ranks
    or an mpi4py communicator. Every rank must still call `init`, with a list that it is in. A
    communicator needs an MPI that allows calls from any thread, which is mpi4py's default.

    `process_sets` is a list of `ProcessSet` to register at once. Horovod's `"dynamic"` is accepted,
    and is not needed. A second call of `init` does nothing until `shutdown`.
    """
    if isinstance(process_sets, str):
        if process_sets.lower() != "dynamic":
            raise ValueError(f"process_sets is {process_sets!r}; give a list, or 'dynamic'")
        process_sets = None
    if not all(isinstance(item, ProcessSet) for item in process_sets or ()):
        raise ValueError(f"process_sets is {process_sets!r}; give a list of ProcessSet")
    if _job.running is None:
        _job.start(comm, process_sets or ())


def shutdown() -> None:
    """Leaves the job, so that the other ranks' later calls fail. Python calls it at exit."""
    _job.stop()


def is_initialized() -> bool:
    """Returns whether `init` has been called, and `shutdown` has not been called since."""
    return _job.running is not None


def rank() -> int:
    """Returns this process's number in the job, from 0 to `size() - 1`."""
    _job.current()
    return channel_of(global_process_set).rank


def size() -> int:
    """Returns the number of ranks in the job."""
    _job.current()
    return channel_of(global_process_set).size


def local_rank() -> int:
    """Returns this rank's number among the ranks of its host, by which scripts choose a GPU.

    In an elastic job it stays the same for as long as the process lives.
    """
    return _job.current().local_rank


def local_size() -> int:
    """Returns the number of ranks on this host."""
    return _job.current().local_size


def cross_rank() -> int:
    """Returns this rank's number among the ranks, one on each host, that have its local rank."""
    return _job.current().cross_rank


def cross_size() -> int:
    """Returns the number of hosts that have a rank with this local rank."""
    return _job.current().cross_size


def is_homogeneous() -> bool:
    """Returns whether all hosts have the same number of ranks."""
    return _job.current().is_homogeneous


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Registers a `ProcessSet` or a list of ranks, and returns the set.

    All ranks make this call, whether or not they are members.
    """
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    _job.current().add(process_set)
    return process_set


def remove_process_set(process_set: ProcessSet) -> bool:
    """Ends a process set. All ranks make this call, whether or not they are members.

    Returns False, and does nothing, for the global set or a set that is not registered.
    """
    return _job.current().remove(process_set)


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Has rank 0 write a Chrome trace of all ranks to `file_path`. `mark_cycles` has no effect."""
    _job.current().world.start_timeline(os.fspath(file_path))


def stop_timeline() -> None:
    """Ends the trace that `start_timeline` began. On rank 0, the file is then complete."""
    _job.current().world.stop_timeline()


def cuda_built() -> bool:
    """Returns True, since every build of Halay takes CUDA tensors."""
    return True


def nccl_built() -> int:
    """Returns 0, since Halay loads NCCL at run time and is not built against it.

    Scripts ask in order to scale the learning rate for Horovod's two-level Adasum. Halay's Adasum
    spans all ranks, so this answer gives the right rate.
    """
    return 0


def mpi_threads_supported() -> bool:
    """Raises ValueError, since Halay does not start MPI."""
    raise ValueError("Halay does not use MPI; ask mpi4py for its thread level")


def _never() -> bool:
    """False: Halay has transports of its own."""
    return False


mpi_built = mpi_enabled = gloo_built = gloo_enabled = ddl_built = ccl_built = rocm_built = _never
"""A function for Horovod's scripts. It returns False, since Halay has its own transports."""
