"""The variables by which processes that Ray or Spark has started become the ranks of one job."""

from __future__ import annotations

import os
import secrets
import socket
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import IO, NamedTuple

from halay.exceptions import HalayError

# These describe a job that the process was started in, and must not reach a new one.
_PLACE = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE")
_MEETING = ("COURIER", "WORKER", "COORDINATOR", "SECRET", "SECRET_FILE", "SECRET_KEY")
OF_OTHER_JOBS = {f"{prefix}_{end}" for prefix in ("HALAY", "HOROVOD") for end in _PLACE + _MEETING}


class Location(NamedTuple):
    """Where the engine has put a process."""

    address: str
    gpus: list[str]


def check_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ValueError(f"{name} is {value!r}; give a whole number from 1 up")


def job_variables(
    start_timeout: float, nics: str | Iterable[str] | None, extra: Mapping[str, object] | None
) -> dict[str, str]:
    """All ranks get the timeout, the driver's settings, `nics` and `extra`. Later ones win."""
    if not isinstance(start_timeout, (int, float)) or not start_timeout > 0:
        raise ValueError(f"the timeout is {start_timeout!r}; give a number of seconds above 0")
    if taken := sorted(OF_OTHER_JOBS.intersection(extra or ())):
        raise ValueError(f"Halay sets {', '.join(taken)} for each rank; leave that out")
    variables = {"HALAY_START_TIMEOUT": str(start_timeout)}
    for name, value in os.environ.items():
        is_portable = name not in OF_OTHER_JOBS and name != "HALAY_ADVERTISE"
        if name.startswith(("HALAY_", "HOROVOD_")) and is_portable:
            variables[name] = value
    if nics:
        variables["HALAY_IFACE"] = nics if isinstance(nics, str) else ",".join(nics)
    return variables | {name: str(value) for name, value in (extra or {}).items()}


def rank_order(locations: Sequence[Location]) -> list[int]:
    """The process that gets each rank. A host's ranks are consecutive."""
    first: dict[str, int] = {}
    for index, location in enumerate(locations):
        first.setdefault(location.address, index)
    return sorted(range(len(locations)), key=lambda index: first[locations[index].address])


def rank_variables(rank: int, locations: Sequence[Location]) -> dict[str, str]:
    """`locations` are in the order of the ranks."""
    own = locations[rank].address
    neighbours = [other for other, location in enumerate(locations) if location.address == own]
    place = rank, len(locations), neighbours.index(rank), len(neighbours)
    variables = {
        f"{prefix}_{name}": str(value)
        for prefix in ("HALAY", "HOROVOD")
        for name, value in zip(_PLACE, place)
    }
    # Scripts pick a GPU by the local rank, so each rank's first one stands at that index.
    shares = [locations[other].gpus for other in neighbours]
    if all(shares):
        gpus = [share[0] for share in shares] + [gpu for share in shares for gpu in share[1:]]
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(dict.fromkeys(gpus))
    return variables


def reserve_coordinator(locations: Sequence[Location], ports: str | None, held: ExitStack) -> str:
    """Rank 0 calls this for `HALAY_COORDINATOR`. `ports` is the value of `HALAY_PORTS`."""
    address = locations[0].address
    if all(location.address == address for location in locations):
        return f"@halay-{secrets.token_hex(12)}"
    is_ipv6 = ":" in address
    # Bound and not listening, it keeps the port from all but a listener that asks for it.
    holder = held.enter_context(socket.socket(socket.AF_INET6 if is_ipv6 else socket.AF_INET))
    for port in _highest_first(ports):
        try:
            holder.bind(("", port))
        except OSError:
            continue
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        return (f"[{address}]" if is_ipv6 else address) + f":{holder.getsockname()[1]}"
    raise HalayError(f"rank 0 ({address}) has no free port; widen HALAY_PORTS, which is {ports!r}")


def _highest_first(ports: str | None) -> Iterable[int]:
    """The ranks' own listeners take the lowest. `init` refuses a range that is malformed."""
    first, _, last = (part.strip() for part in (ports or "").partition("-"))
    if not (first + last).isdecimal():
        return [0]
    return range(min(int(last or first), 65535), int(first or last) - 1, -1)


def private_file(content: bytes, held: ExitStack) -> tuple[IO[bytes], str]:
    """A file that only this user can open, by the path returned, and that no crash can leave."""
    file = held.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    file.write(content)
    file.flush()
    return file, f"/proc/{os.getpid()}/fd/{file.fileno()}"


def secret_variables(secret: str, held: ExitStack) -> dict[str, str]:
    """The secret itself stays out of the environment, which programs like to log."""
    return {"HALAY_SECRET_FILE": private_file(secret.encode(), held)[1]}


def export(variables: Mapping[str, str]) -> None:
    """Makes this process a rank, whatever job it was one of before."""
    for name in OF_OTHER_JOBS:
        os.environ.pop(name, None)
    os.environ.update(variables)
