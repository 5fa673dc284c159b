"""The two lab hosts, and the processes on them."""

import contextlib
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[3]
ADDRESSES = ["10.77.0.1", "10.77.0.2"]
PATIENCE = 60


def names():
    return [f"{os.environ['NETLAB_NAME']}{number}" for number in (1, 2)]


@contextlib.contextmanager
def daemon(host, command, directory, **variables):
    """Runs on host 0 or 1, with a home that has no key file. Ends all that it started."""
    home = directory / f"home{host}"
    home.mkdir(exist_ok=True)
    mark = f"{directory}/{os.urandom(4).hex()}.log"
    own = {"HOME": str(home), "TMPDIR": str(home), "PYTHONPATH": str(HERE), "LAB_DAEMON": mark}
    with Path(mark).open("w") as log:
        process = subprocess.Popen(
            [ROOT / "scripts/lab/netlab", "exec", str(host + 1), *map(str, command)],
            env={**os.environ, **own, **variables},
            cwd=home,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )

    def kill():
        while found := processes("environ", f"LAB_DAEMON={mark}"):
            for pid in found:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        process.kill()
        process.wait()

    try:
        yield kill
    finally:
        kill()
        print(Path(mark).read_text()[-3000:])
        assert not (home / ".halay").exists()


def processes(part, text):
    """Those on the lab's hosts that have `text` in their `cmdline` or `environ`."""
    found = []
    for name in names():
        for pid in map(int, subprocess.check_output(["ip", "netns", "pids", name]).split()):
            with contextlib.suppress(OSError):
                if text.encode() in Path(f"/proc/{pid}/{part}").read_bytes():
                    found.append(pid)
    return found


def wait_until(condition):
    """For the states of Ray, Spark and other hosts' processes, which send no event."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"{condition} is false after {PATIENCE} s"
        time.sleep(0.05)


def is_listening(address, port):
    with socket.socket() as probe:
        return probe.connect_ex((address, port)) == 0


def has_ended(pid):
    try:
        return not Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return True


def assert_no_file_has(text, directory):
    files = [path for path in directory.rglob("*") if path.is_file()]
    assert files
    for path in files:
        with contextlib.suppress(FileNotFoundError):
            assert text.encode() not in path.read_bytes(), path
