"""The actor that is one rank."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import ray

from halay import _basics, _failure, _placement
from halay._placement import Location
from halay.exceptions import HalayError
from halay.ray import ray_logger

# It is given the worker's executable.
Function = Callable[[Any], Any]


class Setup(NamedTuple):
    """What `start` gives every worker."""

    variables: dict[str, str]
    executable: Callable[[], object]


class Worker:
    def __init__(self) -> None:
        self._held = contextlib.ExitStack()
        self._executable: object = None

    def locate(self) -> Location:
        return Location(ray.util.get_node_ip_address(), list(map(str, ray.get_gpu_ids())))

    def reserve_coordinator(self, locations: Sequence[Location], ports: str | None) -> str:
        ports = ports or os.environ.get("HALAY_PORTS")
        return _placement.reserve_coordinator(locations, ports, self._held)

    def export(self, variables: Mapping[str, str], secret: str | None = None) -> None:
        """A call of its own, since unpickling a function may import what reads the variables."""
        secret_file = _placement.secret_variables(secret, self._held) if secret else {}
        _placement.export({**variables, **secret_file})

    def create_executable(self, create: Callable[[], object]) -> None:
        self._executable = self.execute(lambda _: create())

    def execute(self, function: Function, log_queue: object = None) -> Any:
        ray_logger._queue = log_queue
        try:
            return function(self._executable)
        except Exception as error:
            raise _failure.end_job(error) from None

    def leave(self) -> int | None:
        """Does what a process would at its exit, and returns its last rank."""
        rank = _basics.rank() if _basics.is_initialized() else None
        _basics.shutdown()
        return rank


WorkerActor = ray.remote(Worker)


@contextlib.contextmanager
def naming(who: str, rank: int | None = None) -> Iterator[None]:
    """Turns Ray's errors about a worker into HalayError."""
    try:
        yield
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, HalayError):
            raise error.cause from None
        fix = "every node needs the modules that the function uses, and its result must pickle"
        raise _failure.blame(rank, f"{who} could not make the call; {fix}:\n{error}") from None
    except ray.exceptions.RayError as error:
        fix = "see Ray's logs on that node; an elastic job outlives a lost worker"
        raise _failure.blame(rank, f"{who} was lost; {fix}: {error}") from error
