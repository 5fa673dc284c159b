"""Running a Python function as the ranks of a job."""

from __future__ import annotations

import base64
import importlib.metadata
import os
import secrets
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

import cloudpickle

from halay.exceptions import HalayError

Result = TypeVar("Result")


def run(
    func: Callable[..., Result],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int = 1,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    slots: int | None = None,
    reset_limit: int | None = None,
    cooldown_range: Sequence[int] | None = None,
    hosts: str | None = None,
    hostfile: str | None = None,
    host_discovery_script: str | None = None,
    start_timeout: int | None = None,
    ssh_port: int | None = None,
    ssh_identity_file: str | None = None,
    disable_cache: bool | None = None,
    output_filename: str | None = None,
    verbose: int | None = None,
    use_gloo: bool | None = None,
    use_mpi: bool | None = None,
    mpi_args: str | None = None,
    network_interface: str | None = None,
    network_interfaces: Iterable[str] | None = None,
    executable: str | None = None,
    np: int | None = None,
    min_np: int | None = None,
    max_np: int | None = None,
) -> list[Result]:
    """Calls `func(*args, **kwargs)` on each rank of a new job, and returns the results by rank.

    `func` calls `init` itself. If it raises an exception, this raises HalayError from it. The other
    options stand for the flags of `halay run`; `disable_cache`, `use_gloo` and `use_mpi` have no
    effect. `np`, `min_np` and `max_np` are older names for the `num_proc` options. With no hosts
    given, the ranks run on this one, even in a Slurm allocation.

    The pickled function travels over rank 0's stdin, and the results over stdout. So the hosts need
    only this Python at the same path, or at `executable`. An elastic job on several hosts reads the
    function from a private file in the working directory, which the hosts must share.
    """
    if isinstance(network_interfaces, str):
        network_interfaces = [network_interfaces]
    elastic = {
        "--min-np": min_num_proc if min_np is None else min_np,
        "--max-np": max_num_proc if max_np is None else max_np,
        "--host-discovery-script": host_discovery_script,
    }
    size, is_local = (
        num_proc if np is None else np,
        not (hosts or hostfile or host_discovery_script),
    )
    if is_local and "SLURM_JOB_ID" in os.environ:
        # The command would take the allocation, and return no results in all but one srun task.
        hosts = f"localhost:{max(size, int(elastic['--max-np'] or 0))}"
    options = {
        "--num-proc": size,
        "--slots-per-host": slots,
        "--reset-limit": reset_limit,
        "--hosts": hosts,
        "--hostfile": hostfile,
        "--start-timeout": start_timeout,
        "--ssh-port": ssh_port,
        "--ssh-identity-file": ssh_identity_file,
        "--output-filename": output_filename,
        "--mpi-args": mpi_args,
        "--network-interface": ",".join(network_interfaces or ()) or network_interface,
        **elastic,
    }
    flags = [f"{flag}={value}" for flag, value in options.items() if value is not None]
    flags += ["--blacklist-cooldown-range", *map(str, cooldown_range)] if cooldown_range else []
    flags += ["--verbose"] if verbose else []
    mark = f"halay-result-{secrets.token_hex(8)}"
    command = [
        find_command(),
        "run",
        *flags,
        executable or sys.executable,
        "-m",
        "halay._task",
        mark,
    ]

    # Functions of modules travel by name, so the ranks must look where this process does.
    task = cloudpickle.dumps((sys.path, cloudpickle.dumps((func, args, kwargs or {}))))
    with ExitStack() as stack:
        if any(value is not None for value in elastic.values()):
            # A worker that starts later cannot have it from rank 0's stdin.
            file = stack.enter_context(tempfile.NamedTemporaryFile(dir=None if is_local else "."))
            command.append(file.name)
        else:
            file = stack.enter_context(tempfile.NamedTemporaryFile())
        file.write(task)
        file.seek(0)
        job = stack.enter_context(subprocess.Popen(command, stdin=file, stdout=subprocess.PIPE))
        try:
            outcomes = _collect(job.stdout or (), mark.encode())
        except BaseException:
            job.terminate()
            raise
    if job.returncode == 0:
        return [
            cloudpickle.loads(data)
            for _, (kind, data) in sorted(outcomes.items())
            if kind == b"value"
        ]
    raise HalayError(
        f"`{shlex.join(['halay', 'run', *flags])}` exited with status {job.returncode}; its "
        "output names the rank that failed first"
    ) from _first_exception(outcomes.values())


def find_command() -> str:
    """The `halay` that came with this package, whose folder need not be on PATH."""
    try:
        files = importlib.metadata.files("halay") or []
    except importlib.metadata.PackageNotFoundError:
        files = []
    paths = [str(file.locate()) for file in files if file.name == "halay"]
    return next((os.path.normpath(path) for path in paths if os.access(path, os.X_OK)), "halay")


def _collect(lines: Iterable[bytes], mark: bytes) -> dict[tuple[int, int], tuple[bytes, bytearray]]:
    """Passes the job's output on, but for the lines that carry outcomes.

    Those are the mark, the rank, a number of the process, the kind of outcome and a piece of it.
    """
    partial: dict[tuple[int, int], bytearray] = {}
    outcomes = {}
    for line in lines:
        text, found, fields = line.partition(mark)
        if not found or not text.endswith(b"] ") or text.count(b"] ") > 1:
            print(text.decode(errors="replace").rstrip("\n"), flush=True)
        if found:
            rank, process, kind, *piece = fields.split()
            sender = int(rank), int(process)
            partial.setdefault(sender, bytearray()).extend(base64.b64decode(b"".join(piece)))
            if not piece:
                outcomes[sender] = kind, partial.pop(sender)
    return outcomes


def _first_exception(outcomes: Iterable[tuple[bytes, bytearray]]) -> BaseException | None:
    """None if it cannot be rebuilt here. Its traceback is in the output anyway."""
    for kind, data in outcomes:
        if kind == b"error":
            try:
                error: BaseException = cloudpickle.loads(data)
            except Exception:
                return None
            return error
    return None
