"""A thread that finishes calls while the program does other things."""

from __future__ import annotations

import queue
import threading
from typing import Callable


class Worker:
    """Runs tasks in order. Its thread starts with the first."""

    def __init__(self, name: str) -> None:
        self._tasks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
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
        """The thread ends after the tasks that it has."""
        self._is_closed = True
        self._tasks.put(None)

    def join(self) -> None:
        """A thread that is still in PyTorch's C++ when Python exits would abort the process."""
        self.close()
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._thread.join()

    def _serve(self) -> None:
        for task in iter(self._tasks.get, None):
            task()
            del task
