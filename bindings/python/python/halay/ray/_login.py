"""The actor that stands in for sshd: it runs the shell that becomes the agent of `halay run`."""

from __future__ import annotations

import contextlib
import os
import queue
import shlex
import subprocess
import threading
from typing import Any

import ray

from halay.ray._hook import HookServer, Request

# What the agent runs for each worker. Only the node knows where its Python is.
WORKER_COMMAND = ["/bin/sh", "-c", 'eval "exec $WORKER_HOOK"']


class Login:
    def __init__(self) -> None:
        self._events: queue.SimpleQueue[tuple[str, Any] | None] = queue.SimpleQueue()
        self._workers: dict[int, Request] = {}
        hook = shlex.join(HookServer(self._watch_worker).command)
        self._shell = subprocess.Popen(
            "/bin/sh",
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "WORKER_HOOK": hook},
        )
        threading.Thread(target=self._read_output, daemon=True).start()

    def write(self, data: bytes) -> None:
        """To the shell. No data is the end of its input."""
        assert self._shell.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._shell.stdin.write(data)
            self._shell.stdin.flush() if data else self._shell.stdin.close()

    def next_event(self) -> tuple[str, Any] | None:
        """`output` with bytes, `start` with a worker's variables, or `stop` with its number.

        After the shell's end it is None.
        """
        return self._events.get()

    def report_exit(self, worker: int, status: int, complaint: str) -> None:
        if request := self._workers.get(worker):
            request.exit(status, complaint)

    def _read_output(self) -> None:
        assert self._shell.stdout is not None
        while data := os.read(self._shell.stdout.fileno(), 1 << 16):
            self._events.put(("output", data))
        self._shell.wait()
        self._events.put(None)

    def _watch_worker(self, request: Request) -> None:
        worker = int(request.variables["HALAY_WORKER"])
        self._workers[worker] = request
        self._events.put(("start", request.variables))
        request.wait()
        del self._workers[worker]
        self._events.put(("stop", worker))


# One `next_event` and one `write` may each be waiting while workers end.
LoginActor = ray.remote(num_cpus=0, max_concurrency=4)(Login)
