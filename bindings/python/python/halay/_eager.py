"""Horovod's collectives and handles, for any framework whose tensors are plain memory."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Generic, Protocol, TypeVar, cast

from halay._arguments import check_has_rows, check_scattering_op, split_sizes
from halay._compression import Codec
from halay._native import Handle, Output, ReadLoan
from halay._process_sets import ProcessSet, channel_of


class Tensor(Protocol):
    @property
    def shape(self) -> Sequence[int]: ...


T = TypeVar("T", bound=Tensor)
Scales = tuple[float, float]


class Waitable(Protocol):
    """The extension's `Handle`, or what a framework puts around that."""

    def is_done(self) -> bool: ...
    def has_finished(self) -> bool: ...
    def wait(self) -> list[Any]: ...
    def wait_for(self, seconds: float) -> bool: ...


class Placement:
    """Where one call's tensors lie. This class is for host memory."""

    stream = 0
    allocate: Callable[[int, list[int]], object] | None = None

    def track(self, handle: Handle) -> Waitable:
        return handle


ON_HOST = Placement()


class Operation:
    """A call under way. `finish` makes its result from the outputs that it allocated."""

    __slots__ = ("finish", "handle")

    def __init__(self, handle: Waitable, finish: Callable[[list[Output]], Any]) -> None:
        self.handle, self.finish = handle, finish

    def wait(self) -> Any:
        return self.finish(self.handle.wait())

    def only(self) -> Operation:
        """The call of a single tensor, whose result is then no list."""
        finish = self.finish
        self.finish = lambda outputs: finish(outputs)[0]
        return self


class _Issued(int):
    """Horovod's handles are numbers. This one owns its call, so dropping it frees the tensors."""

    operation: Operation | None


_numbers = itertools.count(1)


def issue(operation: Operation) -> int:
    """The handle that an asynchronous call returns."""
    handle = _Issued(next(_numbers))
    handle.operation = operation
    return handle


def poll(handle: int) -> bool:
    """Returns whether the `_async` call of this handle has finished, on its GPU too."""
    operation = _operation_of(handle)
    if operation is None:
        raise ValueError(f"{handle!r} is not the handle of a call, or was synchronized already")
    return operation.handle.has_finished()


def synchronize(handle: int) -> Any:
    """Waits for the `_async` call of this handle, and returns its result.

    The handle must be the very object that the call returned. A second wait for it returns None.
    """
    operation = _operation_of(handle)
    if operation is None:
        return None
    try:
        return operation.wait()
    finally:
        # After Ctrl-C the call goes on, and can be waited for again.
        if operation.handle.is_done():
            cast(_Issued, handle).operation = None


def _operation_of(handle: int) -> Operation | None:
    if isinstance(handle, _Issued):
        return handle.operation
    # To pass it off as spent would be to say that its call is over.
    if handle > 0:
        raise ValueError(f"{handle} is not a handle; give the very object that the call returned")
    return None


class Framework(ABC, Generic[T]):
    """Starts collectives. A subclass says how its framework holds memory."""

    @abstractmethod
    def dense(self, tensor: T, *, to_write: bool = False) -> T:
        """`tensor` itself if it is dense and row-major, and otherwise such a copy."""

    @abstractmethod
    def lend(self, tensor: T) -> object:
        """What the extension takes for a dense tensor."""

    @abstractmethod
    def empty_like(self, tensor: T) -> T:
        """A dense tensor of this shape, type and device."""

    @abstractmethod
    def assign(self, target: T, source: T) -> None:
        """Overwrites `target`."""

    @abstractmethod
    def adopt(self, output: Output, like: T) -> T:
        """An output as a tensor of the type and device of `like`."""

    @abstractmethod
    def counts(self, rows: list[int]) -> T:
        """A vector of int32."""

    def addresses(self, tensor: T) -> tuple[int, int]:
        """Where a tensor's memory begins and ends, with any gaps, if a call could write to it."""
        return 0, 0

    def place(self, tensors: Sequence[T]) -> Placement:
        """For a call on `tensors`, which are all that it lends."""
        return ON_HOST

    def allreduce(
        self,
        tensors: Sequence[T],
        name: str | None,
        op: int,
        scales: Scales,
        process_set: ProcessSet,
        *,
        in_place: bool,
        codec: Codec = None,
    ) -> Operation:
        """Its result is a list."""
        channel, tensors = channel_of(process_set), list(tensors)
        with channel.call("allreduce", name) as call:
            inputs = [self.dense(tensor, to_write=in_place) for tensor in tensors]
            results = inputs if in_place else [self.empty_like(tensor) for tensor in inputs]
            place = self.place(inputs if in_place else inputs + results)
            handle = channel.group.allreduce(
                call,
                list(map(self._lend_for, inputs, tensors)),
                None if in_place else list(map(self.lend, results)),
                op,
                *scales,
                place.stream,
                codec,
            )
        return Operation(
            place.track(handle), lambda _: self._put_back(tensors, results) if in_place else results
        )

    def broadcast(
        self,
        tensor: T,
        root_rank: int,
        name: str | None,
        process_set: ProcessSet,
        *,
        in_place: bool,
    ) -> Operation:
        channel = channel_of(process_set)
        with channel.call("broadcast", name) as call:
            root = channel.root(root_rank)
            if in_place:
                result = self.dense(tensor, to_write=True)
            else:
                result = self.empty_like(self.dense(tensor))
                if channel.group.rank == root:
                    self.assign(result, tensor)
            place, lent = self.place([result]), self._lend_for(result, tensor)
            handle = channel.group.broadcast(call, lent, root, place.stream)
        target = tensor if in_place else result
        return Operation(place.track(handle), lambda _: self._put_back([target], [result])[0])

    def allgather(
        self, tensors: Sequence[T], name: str | None, process_set: ProcessSet
    ) -> Operation:
        """Its result is a list."""
        channel, tensors = channel_of(process_set), list(tensors)
        with channel.call("allgather", name) as call:
            inputs = self._with_rows("allgather", tensors)
            place, lent = self.place(inputs), list(map(self._lend_for, inputs, tensors))
            handle = channel.group.allgather(call, lent, place.stream, place.allocate)
        return Operation(place.track(handle), lambda got: list(map(self.adopt, got, inputs)))

    def alltoall(
        self, tensor: T, splits: Any, name: str | None, process_set: ProcessSet
    ) -> Operation:
        """Its result is the rows, and how many came from each member."""
        channel = channel_of(process_set)
        with channel.call("alltoall", name) as call:
            (dense,), sizes = self._with_rows("alltoall", [tensor]), split_sizes(splits)
            place, lent = self.place([dense]), self._lend_for(dense, tensor)
            handle = channel.group.alltoall(call, lent, sizes, place.stream, place.allocate)
        return Operation(
            place.track(handle), lambda got: (self.adopt(got[0], dense), self.counts(got[0].rows))
        )

    def reducescatter(
        self,
        tensors: Sequence[T],
        name: str | None,
        op: int,
        scales: Scales,
        process_set: ProcessSet,
        codec: Codec = None,
    ) -> Operation:
        """Its result is a list."""
        channel, tensors = channel_of(process_set), list(tensors)
        with channel.call("reducescatter", name) as call:
            inputs = self._with_rows("reducescatter", tensors)
            check_scattering_op(op)
            place, lent = self.place(inputs), list(map(self._lend_for, inputs, tensors))
            handle = channel.group.reduce_scatter(
                call, lent, op, *scales, place.stream, place.allocate, codec
            )
        return Operation(place.track(handle), lambda got: list(map(self.adopt, got, inputs)))

    def _lend_for(self, dense: T, original: T) -> object:
        """Where `dense` is a copy, the extension would not see calls that overlap the original."""
        if dense is original:
            return self.lend(dense)
        return self.lend(dense), ReadLoan(*self.addresses(original))

    def _with_rows(self, operation: str, tensors: Sequence[T]) -> list[T]:
        inputs = [self.dense(tensor) for tensor in tensors]
        for tensor in inputs:
            check_has_rows(operation, tensor.shape)
        return inputs

    def _put_back(self, targets: list[T], results: list[T]) -> list[T]:
        for target, result in zip(targets, results):
            if result is not target:
                self.assign(target, result)
        return targets
