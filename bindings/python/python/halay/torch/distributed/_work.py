"""What a call of `torch.distributed` returns, and how it words an error."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import sysconfig
import threading
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from types import FrameType
from typing import Any, Callable

import torch
from torch import Tensor
from torch._C._distributed_c10d import Work
from torch.futures import Future

from halay._native import Handle, Output
from halay.torch.distributed._worker import Worker

# The program's file and line.
Site = tuple[str, int]
# The call's name, its group's, its tensors, and where it was made.
Description = tuple[str, str, Sequence[Tensor], "Site | None"]

_FOLDERS = (sysconfig.get_path("stdlib"), *torch.__path__, *sys.modules["halay"].__path__)
_LIBRARIES = tuple(f"{folder}{os.sep}" for folder in (*_FOLDERS, sysconfig.get_path("purelib")))
_SHAPES_SHOWN = 4
_TYPED_FUTURES = """
def _after(future: Future[Any], tensors: List[Tensor]) -> List[Tensor]:
    torch.wait(future)
    return tensors

def of_tensors(future: Future[Any], tensors: List[Tensor]) -> Future[List[Tensor]]:
    return fork(_after, future, tensors)
"""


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


class Call(Work):
    """A call under way. Once it is done, `then` makes of its outputs whatever remains to be."""

    _stream: Any = None

    def __init__(
        self,
        handle: Handle,
        results: Sequence[Tensor],
        description: Description,
        worker: Worker,
        then: Callable[[list[Output]], object] | None = None,
    ) -> None:
        Work.__init__(self)
        self._handle, self._results, self._description = handle, results, description
        self._worker, self._then = worker, then
        if then is not None:
            self._finishing = threading.Lock()
        if results and results[0].is_cuda:
            self._stream = torch.cuda.current_stream(results[0].device)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout and not self._ends_within(timeout.total_seconds()):
            raise RuntimeError(
                f"{describe(self._description)} has not finished within its timeout of {timeout}; "
                "it goes on"
            )
        self._finish()
        if self._stream is not None:
            torch.cuda.current_stream(self._stream.device).wait_stream(self._stream)
        return True

    def is_completed(self) -> bool:
        if not self._handle.is_done():
            return False
        self.is_success()
        return True

    def is_success(self) -> bool:
        try:
            self._finish()
        except RuntimeError:
            return False
        return True

    def result(self) -> list[Tensor]:
        self._finish()
        return list(self._results)

    def _source_rank(self) -> int:
        """That of a receive from any rank."""
        self._finish()
        outputs = self._handle.wait()
        if not outputs:
            raise RuntimeError(f"{describe(self._description)} is no receive from any rank")
        return outputs[0].rows[0]

    source_rank = _source_rank

    def get_future(self) -> Future[list[Tensor]]:
        if _probe.is_on:
            _probe.found = self
            return Future()
        # Only an exception in a callback makes a future that C++ sees as failed.
        turn: Future[None] = Future()
        future: Future[list[Tensor]] = turn.then(lambda _: self.result())
        self._worker.run(lambda: turn.set_result(None))
        if self._results and self._results[0].dtype is torch.float16 and _is_called_by_autograd():
            return _typed_futures().of_tensors(future, list(self._results))
        return future

    def _ends_within(self, seconds: float) -> bool:
        with contextlib.suppress(RuntimeError):
            return self._handle.wait_for(seconds)
        return True

    def _finish(self) -> None:
        try:
            outputs = self._handle.wait()
        except RuntimeError as error:
            reword(error, self._description)
            raise
        if self._then is not None:
            stream = torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext()
            # Only in inference mode may any kind of tensor be written.
            with self._finishing, stream, torch.inference_mode():
                if self._then is not None:
                    self._then(outputs)
                    self._then = None


def _is_called_by_autograd() -> bool:
    """Whether C++ asks for a future in a backward pass, with no hook of Python's between."""
    caller = sys._getframe(1).f_back
    return caller is None or caller.f_code.co_name in ("_engine_run_backward", "backward")


@functools.cache
def _typed_futures() -> Any:
    """DDP's built-in FP16 hook needs a future of a C++ list, which only TorchScript can make."""
    unit = torch._C.CompilationUnit()
    unit.define(_TYPED_FUTURES, {"fork": torch.jit.fork, "torch": torch}.get)
    return unit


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
