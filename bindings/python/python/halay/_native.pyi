"""The extension. It is no part of the public interface.

A tensor is a DLPack capsule, which is not consumed, or has `__array_interface__` or `__dlpack__`.
It must be dense and row-major, and is kept alive until its call is waited for. A pair of a tensor
and any object keeps that object too. A call is refused if it would write memory that another has,
or read what another writes.

`stream` is the CUDA stream of a tensor on a GPU. An `op` is one of Horovod's numbers. Ranks count
within the group. Every wait releases the GIL and runs signal handlers.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from halay._order import Numbered

__version__: str
_Name = str | Numbered
# Given an input's place in its call and a shape, it lends a new tensor on the GPU. Any thread asks.
_Allocate = Callable[[int, list[int]], object] | None

class ReadLoan:
    """While it lives, no call may write to these addresses."""

    def __init__(self, start: int, end: int) -> None: ...

class Overlap(ValueError): ...

class StorageHolder:
    def __init__(self, flag_offset: int | None, locks: dict[int, Any], refusal: object) -> None: ...
    def hold(self, storage: object) -> object: ...

class Failure:
    kind: str
    rank: int | None
    message: str

class Output:
    """What a collective allocated. bfloat16 shows as int16. It is aligned only to its element.

    On a GPU it has only `rows`, since the framework has allocated the tensor.
    """

    rows: list[int]  # how many came from each rank; after a reduce-scatter, how many each got
    @property
    def __array_interface__(self) -> dict[str, Any]: ...

class Handle:
    """A call. Any thread may wait for it, again and again. Dropping it cancels nothing."""

    def is_done(self) -> bool:
        """Whether `wait` would return at once. On a GPU, the call is then enqueued."""
    def has_finished(self) -> bool:
        """The same, and a GPU has done it too. Neither changes a stream."""
    def wait(self, stream: int | None = None) -> list[Output]:
        """One output for each tensor, from a call that allocates; otherwise none.

        A receive from any rank has one, whose `rows` is the sender.

        On a GPU it orders `stream`, or else that of the call, and lets go of the tensors. They must
        then be freed only in that stream's order.
        """
    def wait_for(self, seconds: float) -> bool: ...
    def sleep(self) -> None:
        """Waits without ever waking for signals, which only the main thread handles."""

class Residual:
    """What quantisation has dropped from one tensor, kept for its next call."""

    number: int

# A compression's name, and a residual for each tensor or none.
_Codec = tuple[str, list[Residual]] | None

class Group:
    """A process set. The tensors of one call may differ in type, but not in device."""

    rank: int
    size: int
    ranks: list[int]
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
    ) -> Handle: ...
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
    ) -> Handle: ...
    def allgather(
        self, name: _Name, tensors: Sequence[object], stream: int = 0, allocate: _Allocate = None
    ) -> Handle: ...
    def alltoall(
        self,
        name: _Name,
        tensor: object,
        splits: Sequence[int] | None,
        stream: int = 0,
        allocate: _Allocate = None,
    ) -> Handle: ...
    def broadcast(self, name: _Name, tensor: object, root: int, stream: int = 0) -> Handle: ...
    def barrier(self, name: _Name) -> Handle: ...
    def wait_for_gpu(self) -> None:
        """Until it has done the calls that are enqueued."""
    def uses_nccl(self) -> bool:
        """False until the set's first call on a GPU."""
    def join(self) -> int: ...
    def remove(self) -> None: ...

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
    ) -> Handle | None: ...
    def send(self, tensor: object, peer: int | None, tag: int, stream: int = 0) -> Handle | None:
        """None if the message has left already."""
    def receive(
        self, tensor: object, peer: int | None, tag: int, stream: int = 0, allocates: bool = False
    ) -> Handle: ...
    def note_refusal(self, kind: int) -> None: ...
    def wait_for_started(self) -> None: ...
    def set_timeout(self, seconds: float | None) -> None:
        """A shorter `HALAY_STALL_TIMEOUT` that the user has set still counts."""
    def counters(self) -> tuple[int, int]: ...
    def release(self) -> None:
        """Ends the set once all members have called it, and waits for none."""

class DirectCall:
    """A back end's method, which makes its commonest calls itself and passes on the rest."""

    def __init__(
        self, group: OrderedGroup, kind: int, dlpack_api: object, torch: object
    ) -> None: ...
    def __call__(self, *arguments: object) -> Any: ...

class World:
    hosts: list[int]  # for each rank, the lowest on its host
    def everyone(self) -> Group: ...
    def process_set(self, ranks: Sequence[int]) -> Group | None:
        """Its ranks count in this order."""
    def alloc(self, bytes: int) -> Output: ...
    def start_timeline(self, path: str) -> None: ...
    def stop_timeline(self) -> None: ...
    def abort(self, cause: str) -> None: ...
    def shutdown(self) -> None: ...

class Member:
    """This process's place in one world after another."""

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
    def world(self) -> World: ...
    def is_elastic(self) -> bool: ...
    def begin_sync(self) -> tuple[int, bool]: ...
    def end_sync(self) -> None: ...
    def note_commit(self) -> None: ...
    def note_lost_commit(self) -> None: ...
    def have_hosts_changed(self) -> bool: ...
    def regroup(self, cause: Failure | None) -> None: ...
    def finish(self) -> None: ...

class ParameterServer:
    """A rank's role in one. Its tensors are float32, in host memory."""

    place: tuple[int, int] | None  # a worker's index and the number of workers; None on a server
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
    ) -> int: ...
    def finish(self, values: Sequence[object] | None) -> None: ...
    def abort(self, cause: str) -> None: ...
    def wait(self) -> tuple[int, list[int]]: ...

def publish_set(key: list[int] | None, group: Group | None) -> None:
    """Tells the operations in graphs what a plan's ranks stand for now."""

def publish_leader(leader: int) -> None: ...
def register_with_tensorflow(library: Path, version: tuple[int, ...], has_cuda: bool) -> None: ...
def xla_handlers() -> list[int]:
    """The addresses of those for the CPU and for CUDA."""
