"""The native extension, on which the other modules are built. It may change in any release.

A tensor is a DLPack capsule, which is not consumed, or has `__array_interface__` or `__dlpack__`.
It must be dense and row-major, and is kept alive until its call is waited for. A pair of a tensor
and any object keeps that object alive too. A call is refused if it would write memory that another
call uses, or read memory that another call writes.

`stream` is the CUDA stream of a tensor on a GPU. An `op` is one of Horovod's numbers. Ranks count
within the group. Every wait releases the GIL and runs signal handlers.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from halay._order import Numbered

__version__: str
"""Halay's version."""
_Name = str | Numbered
# Given an input's place in its call and a shape, it lends a new tensor on the GPU. Any thread asks.
_Allocate = Callable[[int, list[int]], object] | None

class ReadLoan:
    """While it lives, no call may write to these addresses."""

    def __init__(self, start: int, end: int) -> None: ...

class Overlap(ValueError):
    """A call was refused because its tensors share memory with each other or with another call."""

class StorageHolder:
    """Keeps PyTorch from freeing or moving a storage's memory while a call uses it."""

    def __init__(self, flag_offset: int | None, locks: dict[int, Any], refusal: object) -> None: ...
    def hold(self, storage: object) -> object:
        """Returns an object, and keeps the storage's memory in place while that object lives."""

class Failure:
    """An error of the library, which a `HalayError` keeps so that an elastic job can recover."""

    kind: str
    """The class of the failure, such as "Mismatch"."""
    rank: int | None
    """The rank at fault, where there is a single one."""
    message: str
    """The text of the error."""

class Output:
    """What a collective allocated. bfloat16 shows as int16. It is aligned only to its element.

    On a GPU it has only `rows`, since the framework has allocated the tensor.
    """

    rows: list[int]
    """How many rows came from each rank; after a reduce-scatter, how many each rank got."""
    @property
    def __array_interface__(self) -> dict[str, Any]: ...

class Handle:
    """A call in flight. Any thread may wait for it, repeatedly. Dropping it cancels nothing."""

    def is_done(self) -> bool:
        """Whether `wait` would return at once. On a GPU, the call is then enqueued."""
    def has_finished(self) -> bool:
        """Whether the call is done, on its GPU too. Like `is_done`, it changes no stream."""
    def wait(self, stream: int | None = None) -> list[Output]:
        """One output for each tensor, from a call that allocates; otherwise none.

        A receive from any rank has one, whose `rows` is the sender.

        On a GPU it orders `stream`, or else that of the call, and lets go of the tensors. They must
        then be freed only in that stream's order.
        """
    def wait_for(self, seconds: float) -> bool:
        """Waits for at most `seconds`, and returns whether the call is done."""
    def sleep(self) -> None:
        """Waits without ever waking for signals, which only the main thread handles."""

class Residual:
    """What quantisation has dropped from one tensor, kept for its next call."""

    number: int
    """A random number by which an operation in a graph names it."""

# A compression's name, and a residual for each tensor or none.
_Codec = tuple[str, list[Residual]] | None

class Group:
    """A process set's named calls. One call's tensors may differ in type, but not in device."""

    rank: int
    """This rank's number in the set."""
    size: int
    """The number of members."""
    ranks: list[int]
    """The members' ranks in the world."""
    def allreduce(
        self,
        name: _Name,
        tensors: Sequence[object],
        outputs: Sequence[object] | None,  # None is in place
        op: int,
        prescale: float = 1.0,
        postscale: float = 1.0,
        stream: int = 0,
        codec: _Codec = None,
    ) -> Handle:
        """Starts an allreduce of each tensor."""
    def reduce_scatter(
        self,
        name: _Name,
        tensors: Sequence[object],
        op: int,
        prescale: float = 1.0,
        postscale: float = 1.0,
        stream: int = 0,
        allocate: _Allocate = None,
        codec: _Codec = None,
    ) -> Handle:
        """Starts a reduce-scatter of each tensor, and allocates the outputs."""
    def allgather(
        self, name: _Name, tensors: Sequence[object], stream: int = 0, allocate: _Allocate = None
    ) -> Handle:
        """Starts an allgather of each tensor, and allocates the outputs."""
    def alltoall(
        self,
        name: _Name,
        tensor: object,
        splits: Sequence[int] | None,
        stream: int = 0,
        allocate: _Allocate = None,
    ) -> Handle:
        """Starts an alltoall that sends `splits[j]` rows to member j, and allocates the output."""
    def broadcast(self, name: _Name, tensor: object, root: int, stream: int = 0) -> Handle:
        """Starts a broadcast in place."""
    def barrier(self, name: _Name) -> Handle:
        """Starts a barrier."""
    def wait_for_gpu(self) -> None:
        """Waits until the GPU has done the calls that are enqueued."""
    def uses_nccl(self) -> bool:
        """Whether NCCL carries the set's calls. False until the set's first call on a GPU."""
    def join(self) -> int:
        """Waits until all members have joined, and returns the last to do so."""
    def remove(self) -> None:
        """Ends the set. All members make this call."""

class OrderedGroup:
    """A process set's ordered calls and tagged messages. Tensors count as flat.

    A tensor is free for other calls once its own has ended, whether or not that was waited for.
    """

    def __init__(self, group: Group, label: str) -> None: ...
    def start(
        self,
        kind: int,
        inputs: list[object],
        outputs: Sequence[object] | None,  # None is in place, or allocates if there are sizes
        op: int,
        root: int,
        stream: int,
        blocks: bool,  # It then waits, and returns None unless it allocates.
        # In bytes: what this rank deals to each, and what must come from each.
        sizes: tuple[list[int] | None, list[int] | None] | None = None,
        allocate: _Allocate = None,
        codec: _Codec = None,
    ) -> Handle | None:
        """Starts the collective that `kind` numbers, which ranks match by its order."""
    def send(self, tensor: object, peer: int | None, tag: int, stream: int = 0) -> Handle | None:
        """Starts sending a message, and returns None if it has left already."""
    def receive(
        self, tensor: object, peer: int | None, tag: int, stream: int = 0, allocates: bool = False
    ) -> Handle:
        """Starts receiving a message, from any rank if `peer` is None."""
    def note_refusal(self, kind: int) -> None:
        """Records that Python refused a call, so that the next call is not matched as that one."""
    def wait_for_started(self) -> None:
        """Waits for the collectives that have been started."""
    def set_timeout(self, seconds: float | None) -> None:
        """Sets how long a call may stall. A shorter `HALAY_STALL_TIMEOUT` counts, if it is set."""
    def counters(self) -> tuple[int, int]:
        """Returns the number of ordered calls that are complete, and their bytes."""
    def release(self) -> None:
        """Ends the set once all members have called it, and waits for none."""

class DirectCall:
    """A back end's method, which makes its commonest calls itself and passes on the rest."""

    def __init__(
        self, group: OrderedGroup, kind: int, dlpack_api: object, torch: object
    ) -> None: ...
    def __call__(self, *arguments: object) -> Any: ...

class World:
    """The ranks that are connected to each other at present."""

    hosts: list[int]
    """For each rank, the lowest rank on its host."""
    def everyone(self) -> Group:
        """Returns the group of all ranks."""
    def process_set(self, ranks: Sequence[int]) -> Group | None:
        """Returns the group of these ranks, numbered in this order, or None if this is not one."""
    def alloc(self, bytes: int) -> Output:
        """Allocates a shared buffer of zeros."""
    def start_timeline(self, path: str) -> None:
        """Has rank 0 write a Chrome trace of all ranks to `path`."""
    def stop_timeline(self) -> None:
        """Ends that trace."""
    def abort(self, cause: str) -> None:
        """Fails the job on all ranks, with `cause` in their errors."""
    def shutdown(self) -> None:
        """Leaves the world."""

class Member:
    """This process's membership of a job, which has a new world whenever its ranks change."""

    def __init__(
        self,
        # In place of a launcher: rank, size, and a call that gives all ranks rank 0's text. That
        # runs on a thread of its own.
        rendezvous: tuple[int, int, Callable[[str | None], str]] | None = None,
        *,
        # Whether strangers can read that text, and an earlier attempt's may come first.
        is_open_store: bool = False,
        is_on_one_host: bool = False,
    ) -> None: ...
    def world(self) -> World:
        """Returns the current world."""
    def is_elastic(self) -> bool:
        """Whether the job can go on with other ranks."""
    def begin_sync(self) -> tuple[int, bool]:
        """Returns the rank with the newest commit, and whether this rank holds that commit too."""
    def end_sync(self) -> None:
        """Records that this rank has received the newest commit."""
    def note_commit(self) -> None:
        """Records that the program has committed its state."""
    def note_lost_commit(self) -> None:
        """Records that a sync which failed has overwritten this rank's commit."""
    def have_hosts_changed(self) -> bool:
        """Whether hosts have joined or left. All ranks make this call, and get the same answer."""
    def regroup(self, cause: Failure | None) -> None:
        """Moves to the next world after a failure, or with None after the hosts have changed."""
    def finish(self) -> None:
        """Says that this rank's work is complete, and returns once every rank's is."""

class ParameterServer:
    """A rank's role in a parameter server. Its tensors are float32, in host memory."""

    place: tuple[int, int] | None
    """A worker's index and the number of workers, or None on a server."""
    def __init__(
        self,
        world: World,
        variables: Sequence[object],
        rule: tuple[float, float, bool, int | None],  # rate, momentum, is synchronous, staleness
        servers: int | None,
        is_shared: bool,
    ) -> None: ...
    def exchange(
        self, gradients: Sequence[object] | None, values: Sequence[object] | None, rate: float
    ) -> int:
        """Pushes `gradients` and pulls `values`, where given, and returns the count of updates."""
    def finish(self, values: Sequence[object] | None) -> None:
        """Ends this worker's training, and pulls the trained model into `values` if given."""
    def abort(self, cause: str) -> None:
        """Gives up as a worker, and tells the other ranks why."""
    def wait(self) -> tuple[int, list[int]]:
        """Waits until a server is done, and returns the count of updates and the lost ranks."""

def publish_set(key: list[int] | None, group: Group | None) -> None:
    """Tells the operations in graphs which group these ranks now form. None is the global set."""

def publish_leader(leader: int) -> None:
    """Tells the operations in graphs which rank acts as rank 0 during an elastic sync."""

def register_with_tensorflow(library: Path, version: tuple[int, ...], has_cuda: bool) -> None:
    """Registers Halay's operations with the `libtensorflow_framework` at the path `library`."""

def xla_handlers() -> list[int]:
    """Returns the addresses of Halay's XLA custom-call handlers, for the CPU and for CUDA."""
