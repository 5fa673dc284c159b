"""Waiting for what can only be asked about."""

from __future__ import annotations

import time
from typing import Callable


def poll(is_ready: Callable[[], bool], deadline: float, longest_pause_s: float) -> bool:
    """Whether it is ready by the `deadline`, a time of `time.monotonic`."""
    pause_s = longest_pause_s / 256
    while not is_ready():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause_s)
        pause_s = min(2 * pause_s, longest_pause_s)
    return True
