"""What a call of `torch.distributed` returns, and how it words an error."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import sysconfig
import threading
import time
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from types import FrameType
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor
from torch._C._distributed_c10d import Work
from torch.futures import Future

from halay._eager import Waitable
from halay._native import Output
from halay.torch._streams import on_stream, record_use
from halay.torch.distributed._worker import Worker

# The program's file and line.
Site = tuple[str, int]
# The call's name, its group's, its tensors, and where it was made.
Description = tuple[str, str, Sequence[Tensor], "Site | None"]

_FOLDERS = (sysconfig.get_path("stdlib"), *torch.__path__, *sys.modules["halay"].__path__)
_LIBRARIES = tuple(f"{folder}{os.sep}" for folder in (*_FOLDERS, sysconfig.get_path("purelib")))
_SHAPES_SHOWN = 4


def find_site() -> Site | None:
    """The innermost frame that is not an installed library's."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return None if frame is None else (frame.f_code.co_filename, frame.f_lineno)


def describe(description: Description) -> str:
    """As in `all_reduce of [2, 3] in group "dp" (train.py:88)`."""
    name, group, tensors, site = description
    shapes = ", ".join(str(list(tensor.shape)) for tensor in tensors[:_SHAPES_SHOWN])
    more = " and more" if len(tensors) > _SHAPES_SHOWN else ""
    line = f" ({Path(site[0]).name}:{site[1]})" if site else ""
    return f"{name}{f' of {shapes}{more}' if shapes else ''} in {group}{line}"


def reword(error: BaseException, description: Description) -> None:
    """Has `error` say which call it concerns."""
    if isinstance(error, (RuntimeError, ValueError)):
        error.args = (f"{describe(description)}: {error}",)


class OnGpu(NamedTuple):
    """What a call needs if its results are on a GPU."""

    # Where futures and copies wait for it, so that the program's streams do not.
    side_stream: Any
    # Whether it is enqueued as soon as all ranks have made it.
    is_prompt: Callable[[], bool]


class Call(Work):
    """A call under way. Once it is done, `then` makes of its outputs whatever remains to be."""

    # On a GPU: the point after the work of `then`, and the stream that has that.
    _concluded: tuple[Any, Any] | None = None

    def __init__(
        self,
        handle: Waitable,
        results: Sequence[Tensor],
        description: Description,
        worker: Worker,
        then: Callable[[list[Output]], object] | None,
        on_gpu: OnGpu | None,
    ) -> None:
        Work.__init__(self)
        self.handle, self.results, self._description = handle, results, description
        self._worker, self._then, self._on_gpu = worker, then, on_gpu
        if then is not None:
            self._finishing = threading.Lock()

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout and not self._ends_within(timeout.total_seconds()):
            raise RuntimeError(
                f"{describe(self._description)} has not finished within its timeout of {timeout}; "
                "it goes on"
            )
        self._finish()
        return True

    def is_completed(self) -> bool:
        if not self.handle.has_finished():
            return False
        self.finish_aside()
        return self._concluded is None or bool(self._concluded[0].query())

    def finish_aside(self) -> None:
        """Waits, but has none of the program's streams wait."""
        with on_stream(self._on_gpu.side_stream) if self._on_gpu else contextlib.nullcontext():
            self.is_success()

    def is_success(self) -> bool:
        try:
            self._finish()
        except RuntimeError:
            return False
        return True

    def result(self) -> list[Tensor]:
        self._finish()
        return list(self.results)

    def _source_rank(self) -> int:
        """That of a receive from any rank."""
        self._finish()
        outputs = self.handle.wait()
        if not outputs:
            raise RuntimeError(f"{describe(self._description)} is no receive from any rank")
        return int(outputs[0].rows[0])

    source_rank = _source_rank

    def get_future(self) -> Future[list[Tensor]]:
        if _probe.is_on:
            _probe.found = self
            return Future()
        # Only an exception in a callback makes a future that C++ sees as failed.
        if self._on_gpu is not None:
            return self._future_on(self._on_gpu, _is_called_by_autograd())
        turn: Future[None] = Future()
        future: Future[list[Tensor]] = turn.then(lambda _: self.result())
        self._worker.run(lambda: turn.set_result(None))
        return future

    def _future_on(self, on_gpu: OnGpu, has_no_callbacks: bool) -> Future[list[Tensor]]:
        device = on_gpu.side_stream.device

        def result(_: object) -> list[Tensor]:
            # The future takes its event from the stream that this leaves current, and then puts
            # back the former one.
            torch.cuda.set_stream(on_gpu.side_stream)
            return self.result()

        def complete() -> None:
            with torch.cuda.device(device):
                turn.set_result(None)

        turn: Future[None] = Future(devices=[device])
        future: Future[list[Tensor]] = turn.then(result)
        # As with NCCL's back end, callbacks then run on this thread, so that any calls which they
        # make have the same order on all ranks.
        if self.handle.is_done() or (not has_no_callbacks and on_gpu.is_prompt()):
            complete()
        else:
            self._worker.run(complete)
        return future

    def _ends_within(self, seconds: float) -> bool:
        with contextlib.suppress(RuntimeError):
            return self.handle.wait_for(seconds)
        return True

    def _finish(self) -> None:
        try:
            outputs = self.handle.wait()
        except RuntimeError as error:
            reword(error, self._description)
            raise
        if self._then is not None:
            # Only in inference mode may any kind of tensor be written.
            with self._finishing, torch.inference_mode():
                if self._then is not None:
                    self._then(outputs)
                    if self._on_gpu is not None:
                        stream = torch.cuda.current_stream(self._on_gpu.side_stream.device)
                        self._concluded = stream.record_event(), stream
                    self._then = None
        if self._on_gpu is not None:
            self._description = *self._description[:2], self.results, self._description[3]
            self._follow_conclusion()

    def _follow_conclusion(self) -> None:
        if self._concluded is not None:
            event, theirs = self._concluded
            stream = torch.cuda.current_stream(theirs.device)
            if stream != theirs:
                stream.wait_event(event)
                record_use(self.results, stream)


class Coalesced:
    """Several calls, as the handle of one."""

    def __init__(self) -> None:
        self.calls: list[Call] = []

    def is_done(self) -> bool:
        return all(call.handle.is_done() for call in self.calls)

    def has_finished(self) -> bool:
        return all(call.is_completed() for call in self.calls)

    def wait(self) -> list[Any]:
        for call in self.calls:
            call.wait()
        return []

    def wait_for(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        return all(call.handle.wait_for(max(0, deadline - time.monotonic())) for call in self.calls)


def _is_called_by_autograd() -> bool:
    """Whether C++ asks for a future in a backward pass, with no hook of Python's between."""
    caller = sys._getframe(1).f_back
    return caller is None or caller.f_code.co_name in ("_engine_run_backward", "backward")


class _Sent(Work):
    """Stands for every message that has left by the time that its call returns."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    is_success = is_completed

    def result(self) -> list[Tensor]:
        return []

    def get_future(self) -> Future[list[Tensor]]:
        _probe.found = self if _probe.is_on else None
        future: Future[list[Tensor]] = Future()
        future.set_result([])
        return future


SENT = _Sent()


class _Probe(threading.local):
    is_on = False
    found: Work | None = None


_probe = _Probe()


@functools.cache
def forward_from_wrappers() -> None:
    """The dispatcher wraps a `Call`, and passes on only `wait` and `get_future`. This adds more.

    Without it, `is_completed` would never be true, and `recv` from any rank would raise.
    """

    def forward(name: str) -> None:
        original = getattr(Work, name)

        def method(work: Work) -> Any:
            if name == "is_completed" and original(work):
                return True
            call = _unwrap(work) if type(work) is Work else None
            return original(work) if call is None else getattr(call, name)()

        setattr(Work, name, method)

    for name in ("is_completed", "is_success", "result", "_source_rank", "source_rank"):
        forward(name)


def _unwrap(work: Work) -> Work | None:
    """Another back end's work only returns a future that it has, or raises."""
    _probe.is_on = True
    try:
        with contextlib.suppress(RuntimeError):
            work.get_future()
        return _probe.found
    finally:
        _probe.is_on, _probe.found = False, None
