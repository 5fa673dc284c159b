"""Processes that end with the one that started them, even if that is killed."""

from __future__ import annotations

import contextlib
import subprocess
from collections.abc import Iterator, Sequence
from typing import Any

# The subshell waits for the end of a pipe that only the parent writes, and signals the group.
_WATCH = 'exec 3<&0 </dev/null; (read _ <&3; kill -s "$0" 0) >/dev/null 2>&1 & exec "$@" 3<&-'


@contextlib.contextmanager
def process_group(
    command: Sequence[str], signal: str, **options: Any
) -> Iterator[subprocess.Popen[bytes]]:
    """Runs `command` in a new group, which gets `signal` when this block or this process ends."""
    process = subprocess.Popen(
        ["/bin/sh", "-c", _WATCH, signal, *command],
        stdin=subprocess.PIPE,
        start_new_session=True,
        **options,
    )
    with process:
        yield process
