"""What a call of `torch.distributed` returns, and the threads that finish calls."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
import weakref
from datetime import timedelta
from typing import Any, Callable

import torch
from torch import Tensor
from torch._C._distributed_c10d import Work
from torch.futures import Future

_POLL_S = 0.001
# Beyond this many, finished calls that nobody waits for are let go.
_MOST_UNCLAIMED = 64


class Lane:
    """A thread that runs tasks in order. It starts with the first."""

    def __init__(self, name: str) -> None:
        self._tasks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=_serve, args=(self._tasks,), name=name, daemon=True)
        self._starting, self._is_closed = threading.Lock(), False

    def run(self, task: Callable[[], object]) -> None:
        # A future's callback may make a call and wait for it, as PowerSGD's does.
        if threading.current_thread() is self._thread or self._is_closed:
            task()
            return
        self._tasks.put(task)
        with self._starting:
            if self._thread.ident is None:
                self._thread.start()

    def close(self) -> None:
        """A thread that is still in PyTorch's C++ when Python exits would abort the process."""
        self._is_closed = True
        self._tasks.put(None)
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._thread.join()


def _serve(tasks: queue.SimpleQueue[Callable[[], object] | None]) -> None:
    for task in iter(tasks.get, None):
        task()
        del task


class Unclaimed:
    """The calls that nobody has waited for.

    A barrier finishes them. And PyTorch 2.1's C++ does not keep their Python halves alive.
    """

    def __init__(self) -> None:
        self.calls: dict[int, Call] = {}

    def add(self, call: Call) -> None:
        self.calls[id(call)] = call
        if len(self.calls) > _MOST_UNCLAIMED:
            oldest = next(iter(self.calls.copy().values()))
            if oldest.is_completed():
                self.calls.pop(id(oldest), None)


class Call(Work):
    """A call under way. `finish` waits for it, and puts its results into `tensors`."""

    def __init__(
        self,
        is_done: Callable[[], bool],
        finish: Callable[[], object],
        tensors: list[Tensor],
        lane: Lane,
        unclaimed: Unclaimed,
    ) -> None:
        super().__init__()
        self._is_done, self._tensors, self._lane = is_done, tensors, lane
        self._finish: Callable[[], object] | None = finish
        self._finishing = threading.Lock()
        self._unclaimed = weakref.ref(unclaimed)
        on_gpu = tensors and tensors[0].is_cuda
        self._stream = torch.cuda.current_stream(tensors[0].device) if on_gpu else None
        unclaimed.add(self)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout:
            deadline = time.monotonic() + timeout.total_seconds()
            while not self._is_done():
                if time.monotonic() > deadline:
                    raise RuntimeError(f"the call has not finished within {timeout}; it goes on")
                time.sleep(_POLL_S)
        self._claim()
        self.result()
        if self._stream is not None:
            torch.cuda.current_stream(self._stream.device).wait_stream(self._stream)
        return True

    def is_completed(self) -> bool:
        if not self._is_done():
            return False
        self.is_success()
        return True

    def is_success(self) -> bool:
        try:
            self.result()
        except RuntimeError:
            return False
        return True

    def result(self) -> list[Tensor]:
        stream: Any = contextlib.nullcontext()
        if self._stream is not None:
            stream = torch.cuda.stream(self._stream)
        with self._finishing, stream:
            if self._finish is not None:
                self._finish()
                self._finish = None
        return self._tensors

    def get_future(self) -> Future[list[Tensor]]:
        self._claim()
        # Only an exception in a callback makes a future that C++ sees as failed.
        turn: Future[None] = Future()
        future: Future[list[Tensor]] = turn.then(lambda _: self.result())
        self._lane.run(lambda: turn.set_result(None))
        return future

    def _claim(self) -> None:
        unclaimed = self._unclaimed()
        if unclaimed is not None:
            unclaimed.calls.pop(id(self), None)
