"""Commands that `halay run` starts, and that a thread of a Ray process carries out.

As a program, `_hook.py SOCKET [ARGUMENT...]` hands its arguments, Halay's variables and its three
streams to the `HookServer` at SOCKET, and exits as that says. It imports neither Ray nor Halay, so
it starts quickly.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import struct
import sys
import threading
from collections.abc import Callable

_MAX_REQUEST_BYTES = 1 << 17


class Request:
    """One run of the program."""

    def __init__(self, connection: socket.socket, text: bytes, streams: list[int]) -> None:
        self._connection = connection
        self.arguments: list[str]
        self.variables: dict[str, str]
        self.arguments, self.variables = json.loads(text)
        self.stdin, self.stdout, self.stderr = map(os.fdopen, streams, ["rb", "wb", "wb"])

    def exit(self, status: int, complaint: str = "") -> None:
        """Ends the program, unless it has ended."""
        with contextlib.suppress(OSError, ValueError):
            if complaint:
                self.stderr.write(complaint.encode(errors="replace") + b"\n")
                self.stderr.flush()
            self._connection.send(bytes([status]))

    def wait(self) -> None:
        """Until the program has ended, as it does when `halay run` kills it."""
        with contextlib.suppress(OSError):
            self._connection.recv(1)

    def close(self) -> None:
        for stream in (self.stdout, self.stderr, self.stdin):
            with contextlib.suppress(OSError):
                stream.close()


class HookServer:
    """Calls `handle` on a new thread for each run of `command`, until it is closed."""

    def __init__(self, handle: Callable[[Request], None]) -> None:
        name = f"halay-hook-{os.urandom(12).hex()}"
        self.command = [sys.executable, "-I", "-S", __file__, name]
        self._handle = handle
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(f"\0{name}")
        self._listener.listen(socket.SOMAXCONN)
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with self._listener, contextlib.suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                # Any user of the host can dial an abstract socket.
                peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                if struct.unpack("iII", peer)[1] == os.geteuid():
                    threading.Thread(target=self._serve, args=[connection], daemon=True).start()
                else:
                    connection.close()

    def _serve(self, connection: socket.socket) -> None:
        with connection:
            text, streams, _, _ = socket.recv_fds(connection, _MAX_REQUEST_BYTES, 3)
            if not text:
                return
            for stream in streams:
                os.set_inheritable(stream, False)
            with contextlib.closing(Request(connection, text, streams)) as request:
                try:
                    self._handle(request)
                except Exception as error:
                    request.exit(1, f"{type(error).__name__}: {error}")


def main(name: str, *arguments: str) -> int:
    variables = {name: value for name, value in os.environ.items() if name.startswith("HALAY_")}
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.connect(f"\0{name}")
        socket.send_fds(connection, [json.dumps([arguments, variables]).encode()], [0, 1, 2])
        return (connection.recv(1) or b"\1")[0]


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
