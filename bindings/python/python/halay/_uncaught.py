"""Telling the other ranks of an uncaught exception, however slowly this process then exits."""

from __future__ import annotations

import functools
import sys
import traceback
from types import TracebackType

from halay._native import World

# Those that this process is in now.
worlds: set[World] = set()


def watch(world: World) -> None:
    """Whoever ends `world` takes it out of `worlds`."""
    worlds.add(world)
    _install()


@functools.cache
def _install() -> None:
    print_exception = sys.excepthook

    def end_job(kind: type[BaseException], error: BaseException, at: TracebackType | None) -> None:
        if not (sys.flags.inspect or hasattr(sys, "ps1")):
            for world in list(worlds):
                world.abort(traceback.format_exception_only(kind, error)[-1].strip())
        print_exception(kind, error, at)

    sys.excepthook = end_job
