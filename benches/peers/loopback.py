"""For benchmarks that start their own processes, of frameworks that listen on every interface."""

from __future__ import annotations

import socket
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess


def require_only_loopback() -> None:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit(f"{sys.argv[0]}: this network has more than loopback; use a namespace")


def free_addresses(count: int) -> list[str]:
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{each.getsockname()[1]}" for each in held]


def run_to_end(workers: Sequence[BaseProcess], servers: Sequence[BaseProcess] = ()) -> None:
    """Servers never end by themselves."""
    everyone = [*workers, *servers]
    for process in everyone:
        process.start()
    try:
        while any(each.is_alive() for each in workers) and not any(p.exitcode for p in everyone):
            wait([each.sentinel for each in everyone if each.is_alive()], timeout=1)
        if any(each.exitcode for each in everyone):
            sys.exit(f"{sys.argv[0]}: a process failed")
    finally:
        for process in everyone:
            process.kill()
