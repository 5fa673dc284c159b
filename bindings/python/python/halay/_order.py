"""Numbering the calls that have no name, which ranks match by their order.

With its number, a call carries the thread and the site that made it. From those, rank 0 tells
when equal numbers may stand for different calls, and fails the job.
"""

from __future__ import annotations

import sys
import threading
import zlib
from pathlib import Path
from types import FrameType

# The name, the thread, the site, the refusals just before it, and whether one was at this site.
Numbered = tuple[str, int, int, int, bool]

_PACKAGE = f"{Path(__file__).parent}/"
_SITE_FRAMES = 24


class Order:
    """A `with` block gets the next number, and uses it up unless it raises."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._number = 0
        self._refused_sites: list[int] = []

    def __enter__(self) -> Numbered:
        thread, site = _thread(), _site()
        self._lock.acquire()
        refused = self._refused_sites
        refusals = _digest(refused) if refused else 0
        return f"call {self._number}", thread, site, refusals, site in refused

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if kind is None:
            self._number += 1
            self._refused_sites.clear()
        else:
            self.note_refusal()
        self._lock.release()

    def note_refusal(self) -> None:
        """The call that the program is making now goes no further."""
        self._refused_sites.append(_site())


def _site() -> int:
    """The lines by which the program came to Halay."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    lines: list[int] = []
    while frame is not None and len(lines) < _SITE_FRAMES:
        lines.append(frame.f_lineno)
        frame = frame.f_back
    return _digest(lines)


def _thread() -> int:
    """What this thread runs, and how many that run the same were started before it.

    Threads that a framework or Halay started, as for a backward pass, act for the main one.
    """
    own = threading.current_thread()
    if (
        own is threading.main_thread()
        or isinstance(own, threading._DummyThread)
        or own.name.startswith("halay-")
    ):
        return 0
    task, started = _task_of(own), threading.get_native_id()
    earlier = [
        other
        for other in threading.enumerate()
        if (other.native_id or started) < started and _task_of(other) == task
    ]
    return _digest([zlib.crc32(task.encode()), sum(not _is_idle(other) for other in earlier)])


def _task_of(thread: threading.Thread) -> str:
    target = getattr(thread, "_target", None)
    return getattr(target, "__qualname__", type(thread).__qualname__)


def _is_idle(thread: threading.Thread) -> bool:
    """A pool of `concurrent.futures` gives a task to whichever of its threads is free."""
    frame = sys._current_frames().get(thread.ident or 0)
    return frame is None or frame.f_globals.get("__name__") == "concurrent.futures.thread"


def _digest(numbers: list[int]) -> int:
    # Unlike that of a string, the hash of integers is the same in every process.
    return abs(hash(tuple(numbers)))
