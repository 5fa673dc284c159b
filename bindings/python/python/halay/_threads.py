"""Telling threads apart in a way that is the same on all ranks.

Python's own numbers would not do: one rank may start a thread that the others do not.
"""

from __future__ import annotations

import itertools
import re
import sys
import threading
import zlib
from collections import Counter
from collections.abc import Iterable
from concurrent.futures.thread import _WorkItem
from types import FrameType
from weakref import WeakKeyDictionary

_lock = threading.Lock()
_labels: WeakKeyDictionary[threading.Thread, str] = WeakKeyDictionary()
_counts: Counter[str] = Counter()


def describe_thread() -> tuple[int, bool]:
    """A digest that is 0 for the main thread, and whether another thread now has the same."""
    thread = threading.current_thread()
    # Python did not start a dummy thread. A framework's threads and Halay's act for some other.
    is_helper = isinstance(thread, threading._DummyThread) or thread.name.startswith("halay-")
    if thread is threading.main_thread() or is_helper:
        return 0, False
    label = _pool_task(sys._getframe())
    if label is None:
        return _digest(_label(thread)), False
    # A pool gives a task to any of its threads, and keeps no record of the tasks' order.
    tasks = list(map(_pool_task, sys._current_frames().values()))
    return _digest(label), tasks.count(label) > 1


def thread_digest() -> int:
    """The same, but like tasks of a pool differ by the order in which their threads started."""
    digest, is_shared = describe_thread()
    if not is_shared:
        return digest
    own, frames = threading.current_thread(), sys._current_frames()
    label = _pool_task(sys._getframe())
    earlier = itertools.takewhile(lambda each: each is not own, threading.enumerate())
    return digest + sum(_pool_task(frames.get(each.ident or 0)) == label for each in earlier)


def _label(thread: threading.Thread) -> str:
    """Its name, if the program chose one. Or what it runs, and how many such were made before."""
    with _lock:
        if thread not in _labels and (own := _number(thread)):
            # Unlike `enumerate`, this has the threads that are yet to start.
            made = filter(None, (each() for each in list(threading._dangling.data)))  # type: ignore[attr-defined]
            unfinished = [each for each in made if each.ident is None or each.is_alive()]
            for each in sorted(unfinished, key=_number):
                if 0 < _number(each) <= own and each not in _labels:
                    target = getattr(each, "_target", None) or type(each)
                    task = _task(target, getattr(each, "_args", ()))
                    _counts[task] += 1
                    _labels[each] = f"{task} {_counts[task]}"
        return _labels.get(thread, thread.name)


def _number(thread: threading.Thread) -> int:
    match = re.fullmatch(r"Thread-(\d+)( \(.*\))?", thread.name)
    return int(match[1]) if match else 0


def _pool_task(frame: FrameType | None) -> str | None:
    """None unless this stack runs a task of a `ThreadPoolExecutor`."""
    while frame is not None:
        if frame.f_code is _WorkItem.run.__code__ and (item := frame.f_locals.get("self")):
            return _task(*(item.task[:2] if sys.version_info >= (3, 14) else (item.fn, item.args)))
        frame = frame.f_back
    return None


def _task(function: object, arguments: Iterable[object]) -> str:
    """The names of a function and of those that it is given. Other arguments differ by rank."""
    functions = filter(callable, [function, *arguments])
    return " ".join(getattr(each, "__qualname__", type(each).__qualname__) for each in functions)


def _digest(label: str) -> int:
    return zlib.crc32(label.encode()) + 1
