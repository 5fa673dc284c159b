"""A parameter server that ends when training does.

    import halay.ps

    role = halay.ps.start(variables, learning_rate=0.1, mode="asynchronous")
    if isinstance(role, halay.ps.Server):
        role.wait()
    else:
        with role as worker:
            for batch in batches[worker.index :: worker.workers]:
                worker.step(gradients(variables, batch))

Variables are float32, in host memory, and are updated in place. They are NumPy arrays, anything
with DLPack, or variables with `assign`, as TensorFlow's and Keras's are.
"""

from __future__ import annotations

import operator
import traceback
from collections.abc import Iterable
from types import TracebackType
from typing import Any, Literal, NamedTuple

import numpy as np

from halay import _basics, _job
from halay._native import ParameterServer

__all__ = ["Report", "Server", "Worker", "start"]

_MODES = ("synchronous", "asynchronous")


def start(
    variables: Iterable[Any],
    learning_rate: float,
    *,
    momentum: float = 0.0,
    mode: Literal["synchronous", "asynchronous"] | None = None,
    staleness: int | None = None,
    servers: int | None = None,
    shared: bool = False,
) -> Worker | Server:
    """Joins the job if need be, and gives this rank its role. All ranks make the same call.

    The servers start with the first worker's `variables`, and every other worker's get the
    servers' values. List them in the order of the forward pass. Those of a server may be none.

    `mode` is synchronous unless `staleness` is given, which is how many steps an asynchronous
    worker may be ahead of the slowest. The last `servers` ranks only serve; if they are `shared`,
    so many of the workers serve too. With no count, the `ps` tasks of `TF_CONFIG` serve, or else
    every rank both trains and serves.
    """
    if mode is not None and mode not in _MODES:
        raise ValueError(f"mode is {mode!r}; give one of {_MODES}")
    if mode == "synchronous" and staleness is not None:
        raise ValueError("synchronous workers are never stale; leave out staleness or mode")
    for name, count in ("staleness", staleness), ("servers", servers):
        if count is not None and not 0 <= operator.index(count) < 2**32:
            raise ValueError(f"{name} is {count}; give a whole number from 0 to below 2**32")
    held = _Variables(variables)
    _basics.init()
    rule = (learning_rate, momentum, mode != "asynchronous", staleness)
    native = ParameterServer(_job.current().world, held.memory, rule, servers, shared)
    if native.place is None:
        return Server(native)
    held.publish()
    return Worker(native, held, native.place, learning_rate)


class Worker:
    """A rank that trains.

    End with `finish`, or use it in a `with` block. A worker that only exits counts as lost.
    """

    index: int
    """Its place among the workers, from 0. Choose its share of the data by it."""
    workers: int
    """How many workers started."""
    learning_rate: float
    """For its later pushes. A synchronous update takes that of the first worker still training."""
    updates: int
    """How many updates every server had applied at its last push or pull."""

    def __init__(
        self, native: ParameterServer, held: _Variables, place: tuple[int, int], rate: float
    ) -> None:
        self._native, self._held, self._has_finished = native, held, False
        self.index, self.workers = place
        self.learning_rate, self.updates = rate, 0

    def step(self, gradients: Iterable[Any]) -> None:
        """A `push` and then a `pull`, but faster: both travel at once."""
        self._exchange(_readable(gradients), pulls=True)

    def push(self, gradients: Iterable[Any]) -> None:
        """Sends one gradient for each variable, and returns once they are applied."""
        self._exchange(_readable(gradients), pulls=False)

    def pull(self) -> None:
        """Gives the variables the servers' values, once the mode allows."""
        self._exchange(None, pulls=True)

    def finish(self, *, pull: bool = False) -> None:
        """Tells the servers that this worker is done. The others train on.

        With `pull`, it waits until all are done or lost, and the variables get the trained model.
        A rank that also serves waits in any case.
        """
        self._has_finished = True
        self._native.finish(self._held.memory if pull else None)
        if pull:
            self._held.publish()

    def __enter__(self) -> Worker:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        """Finishes. After an exception this worker is lost instead, and the others hear why."""
        if error is not None and not (isinstance(error, SystemExit) and not error.code):
            cause = traceback.format_exception_only(kind, error)[-1].strip()
            self._native.abort(cause.encode(errors="replace").decode())
        elif not self._has_finished:
            self.finish()

    def _exchange(self, gradients: list[object] | None, *, pulls: bool) -> None:
        values = self._held.memory if pulls else None
        self.updates = self._native.exchange(gradients, values, self.learning_rate)
        if pulls:
            self._held.publish()


class Report(NamedTuple):
    """How training went, as one server saw it."""

    updates: int
    """How many updates the server applied."""
    lost: list[int]
    """The ranks of the workers that training went on without."""


class Server:
    """A rank that only serves. It is already serving when `start` returns it."""

    def __init__(self, native: ParameterServer) -> None:
        self._native = native

    def wait(self) -> Report:
        """Returns once every worker has finished or is lost.

        It raises if all are lost, or if a synchronous one is.
        """
        return Report(*self._native.wait())


class _Variables:
    """The memory that pulls fill. A variable with `assign` lends none, and so gets a copy."""

    def __init__(self, variables: Iterable[Any]) -> None:
        self._tensors: list[Any] = []
        self._copies: list[tuple[Any, object]] = []
        for variable in _listed(variables, "variables"):
            if hasattr(variable, "assign"):
                self._tensors.append(np.array(variable.numpy(), order="C"))
                self._copies.append((variable, self._tensors[-1]))
            else:
                self._tensors.append(variable)

    @property
    def memory(self) -> list[object]:
        """Found afresh for each call, since a parameter may have been given other storage."""
        return list(map(_detached, self._tensors))

    def publish(self) -> None:
        for variable, copy in self._copies:
            # A framework may keep the array that it is given, which the next pull overwrites.
            variable.assign(np.array(copy))


def _readable(gradients: Iterable[Any]) -> list[object]:
    tensors = []
    for index, gradient in enumerate(_listed(gradients, "gradients")):
        if gradient is None:
            raise ValueError(f"gradient {index} is None; give zeros, or leave its variable out")
        if hasattr(gradient, "dense_shape"):
            raise ValueError(f"gradient {index} is sparse; pass it through tf.convert_to_tensor")
        tensor = _detached(gradient)
        if hasattr(tensor, "__array__") or isinstance(tensor, (float, list)):
            tensor = np.require(np.asarray(tensor), np.float32, ["C", "A"])
        tensors.append(tensor)
    return tensors


def _listed(tensors: Iterable[Any], what: str) -> Iterable[Any]:
    """One array would pass for a list of its rows, and a dictionary for one of its keys."""
    if hasattr(tensors, "shape") or hasattr(tensors, "keys"):
        raise ValueError(f"the {what} are one {type(tensors).__name__}; give a list of tensors")
    return tensors


def _detached(tensor: Any) -> Any:
    """PyTorch lends no tensor that requires a gradient."""
    return tensor.detach() if hasattr(tensor, "detach") else tensor
