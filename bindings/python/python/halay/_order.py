"""Numbering the calls that have no name, which ranks match by their order.

With its number, a call carries the thread and the site that made it. From those, rank 0 tells
when equal numbers may stand for different calls, and fails the job.
"""

from __future__ import annotations

import sys
import threading
from pathlib import Path
from types import FrameType

from halay._threads import thread_digest

# The number, the thread, the site, the refusals just before it, and whether one was at this site.
Numbered = tuple[int, int, int, int, bool]

_PACKAGE = f"{Path(__file__).parent}/"
_SITE_FRAMES = 24


class Order:
    """A `with` block gets the next number, and uses it up unless it raises."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._number = 0
        self._refused_sites: list[int] = []

    def __enter__(self) -> Numbered:
        thread, site = thread_digest(), _site()
        self._lock.acquire()
        refused = self._refused_sites
        refusals = _digest(refused) if refused else 0
        return self._number, thread, site, refusals, site in refused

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


def _digest(numbers: list[int]) -> int:
    # Unlike that of a string, the hash of integers is the same in every process.
    return abs(hash(tuple(numbers)))
