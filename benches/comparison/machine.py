"""What the comparison asks of Linux: cores, a private network, and its traffic counter."""

import ctypes
import fcntl
import os
import platform
import re
import socket
import struct
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from . import ComparisonError

CLONE_NEWUTS = 0x0400_0000
CLONE_NEWUSER = 0x1000_0000
CLONE_NEWNET = 0x4000_0000
SIOCSIFFLAGS = 0x8914
IFF_UP = 1


def description() -> str:
    """The CPU's model, how many CPUs we may use, and the kernel."""
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    name = model[1] if model else platform.machine()
    return f"{name}, {len(os.sched_getaffinity(0))} CPUs, Linux {platform.release()}"


def two_cores() -> str:
    """Two of our CPUs that are not threads of one core, as a list for taskset."""
    by_core: dict[str, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        by_core.setdefault(siblings.read_text() if siblings.exists() else str(cpu), cpu)
    if len(by_core) < 2:
        raise ComparisonError("this case needs two cores, and only one is available")
    first, second, *_ = by_core.values()
    return f"{first},{second}"


@contextmanager
def second_core_busy() -> Iterator[None]:
    """Keeps the second of `two_cores` computing, as a data loader or a backward pass would."""
    core = two_cores().split(",")[1]
    spin = ["taskset", "--cpu-list", core, "sh", "-c", "while :; do :; done"]
    with subprocess.Popen(spin) as process:
        try:
            yield
        finally:
            process.kill()


def enter_private_network() -> None:
    """Moves this process to a network that has only loopback.

    The peers' launchers listen on every interface without authentication, whatever they are told
    about the data's path. It also keeps other programs' traffic out of `loopback_bytes`.
    """
    user, group = os.geteuid(), os.getegid()
    flags = CLONE_NEWNET | CLONE_NEWUTS | (CLONE_NEWUSER if user else 0)
    try:
        if ctypes.CDLL(None, use_errno=True).unshare(flags) != 0:
            raise OSError(os.strerror(ctypes.get_errno()))
        if user:
            Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
            Path("/proc/self/setgroups").write_text("deny")
            Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
        socket.sethostname("localhost")  # launchers dial the host's name
        with socket.socket() as handle:
            fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    except OSError as error:
        advice = "pass --host-network to do without, if you trust the network you are on"
        raise ComparisonError(f"cannot set up a private network: {error}; {advice}") from error


def loopback_bytes() -> int:
    """The bytes that have crossed this network's loopback interface so far."""
    counter = re.search(r"^\s*lo:\s*(\d+)", Path("/proc/net/dev").read_text(), re.MULTILINE)
    if not counter:
        raise ComparisonError("/proc/net/dev lists no loopback interface")
    return int(counter[1])
