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

Average, Sum, Adasum, Min, Max, Product, BitAnd, BitOr, BitXor = range(9)


def init(
    comm: Sequence[int] | Any = None, process_sets: Sequence[ProcessSet] | str | None = None
) -> None:
    """Joins the job, and returns once every rank has. With no launcher, this is rank 0 of 1.

    `comm` is an mpi4py communicator, or those of the launcher's ranks that are to count as all.
    `process_sets` are registered at once. A second call does nothing until `shutdown`.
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
    """Leaves the job. The other ranks' later calls fail. It is called at exit."""
    _job.stop()


def is_initialized() -> bool:
    """Whether `init` has been called, and `shutdown` not since."""
    return _job.running is not None


def rank() -> int:
    """This process's number in the job, from 0."""
    _job.current()
    return channel_of(global_process_set).rank


def size() -> int:
    """The number of ranks."""
    _job.current()
    return channel_of(global_process_set).size


def local_rank() -> int:
    """This rank's place on its host. An elastic worker keeps its own for life."""
    return _job.current().local_rank


def local_size() -> int:
    """The number of ranks on this host."""
    return _job.current().local_size


def cross_rank() -> int:
    """This rank's place among those that have its local rank."""
    return _job.current().cross_rank


def cross_size() -> int:
    """The number of hosts that have this local rank."""
    return _job.current().cross_size


def is_homogeneous() -> bool:
    """Whether all hosts have as many ranks."""
    return _job.current().is_homogeneous


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Registers a set. All ranks make this call, members or not."""
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    _job.current().add(process_set)
    return process_set


def remove_process_set(process_set: ProcessSet) -> bool:
    """Ends a set, unless it is the global one or unregistered. All ranks make this call."""
    return _job.current().remove(process_set)


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Has rank 0 write a Chrome trace of all ranks. There are no cycles to mark."""
    _job.current().world.start_timeline(os.fspath(file_path))


def stop_timeline() -> None:
    """Ends the trace. On rank 0, the file is then complete."""
    _job.current().world.stop_timeline()


def cuda_built() -> bool:
    """True: every build takes CUDA tensors."""
    return True


def nccl_built() -> int:
    """0: NCCL is loaded at run time.

    Scripts ask in order to scale the learning rate for Horovod's two-level Adasum. Halay's spans
    all ranks, so this answer gives the right rate.
    """
    return 0


def mpi_threads_supported() -> bool:
    """Raises ValueError, since Halay does not start MPI."""
    raise ValueError("Halay does not use MPI; ask mpi4py for its thread level")


def _never() -> bool:
    """False: Halay has transports of its own."""
    return False


mpi_built = mpi_enabled = gloo_built = gloo_enabled = ddl_built = ccl_built = rocm_built = _never
