"""Running a function in the background."""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Callable


def in_thread(
    target: Callable[..., object],
    args: tuple[Any, ...] = (),
    name: str | None = None,
    daemon: bool = True,
    silent: bool = False,
) -> threading.Thread:
    """Starts `target(*args)` on a new thread, and returns that. `silent` hides its exceptions."""
    if not isinstance(args, tuple):
        raise ValueError(f"args is a {type(args).__name__}; give a tuple")

    def run() -> None:
        with contextlib.suppress(*[Exception] if silent else []):
            target(*args)

    thread = threading.Thread(target=run, name=name, daemon=daemon)
    thread.start()
    return thread
