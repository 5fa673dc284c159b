"""One Spark task: it meets the others, and runs its rank.

The rank is a process of its own, since Spark uses the task's again for other jobs.
"""

from __future__ import annotations

import json
import os
import pickle
import signal
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import pyspark

from halay import _failure, _lifeline, _placement
from halay._placement import Location
from halay.exceptions import HalayError

# Only the text of a task's exception reaches the driver, amid Spark's own.
FAILURE = "halay-failure {rank}\n{text}\nhalay-failure-end"


# With no repr, since that would show the secret.
@dataclass(repr=False)
class Job:
    call: bytes
    variables: dict[str, str]
    secret: str
    executable: str | None


def run_task(job: Job, _: object) -> Iterator[tuple[int, bytes]]:
    with ExitStack() as held:
        rank, variables = _meet(pyspark.BarrierTaskContext.get(), job, held)
        outcome = _run_rank(rank, job, variables, held)
    if isinstance(outcome, HalayError):
        # Spark reports the first task to fail, and ends the rest.
        if _failure.may_follow_from_another(outcome):
            time.sleep(_failure.CAUSE_WAIT_SECONDS)
        raise HalayError(FAILURE.format(rank=rank, text=outcome))
    yield rank, outcome


def _meet(task: Any, job: Job, held: ExitStack) -> tuple[int, dict[str, str]]:
    index, gpus = task.partitionId(), task.resources().get("gpu")
    address = task.getTaskInfos()[index].address.rpartition(":")[0].strip("[]")
    own = json.dumps(Location(address, gpus.addresses if gpus else []))
    by_task = [Location(*json.loads(text)) for text in task.allGather(own)]
    order = _placement.rank_order(by_task)
    rank, locations = order.index(index), [by_task[each] for each in order]

    variables = {k: v for k, v in os.environ.items() if k not in _placement.OF_OTHER_JOBS}
    if job.executable is None:
        # It has the files of `addPyFile`.
        variables["PYTHONPATH"] = os.pathsep.join(sys.path)
    variables |= {"PYTHONUNBUFFERED": "1"} | _placement.rank_variables(rank, locations)
    variables |= job.variables | _placement.secret_variables(job.secret, held)
    ports = variables.get("HALAY_PORTS")
    offer = _placement.reserve_coordinator(locations, ports, held) if rank == 0 else ""
    return rank, variables | {"HALAY_COORDINATOR": task.allGather(offer)[order[0]]}


def _run_rank(
    rank: int, job: Job, variables: dict[str, str], held: ExitStack
) -> bytes | HalayError:
    _, call_path = _placement.private_file(job.call, held)
    outcome, outcome_path = _placement.private_file(b"", held)
    python = job.executable or sys.executable
    command = [python, "-m", "halay._spark_rank", call_path, outcome_path]
    with _lifeline.process_group(command, "KILL", env=variables, stdout=2) as process:
        status = process.wait()
    try:
        found: bytes | HalayError = pickle.load(outcome)
    except (EOFError, pickle.UnpicklingError):
        if status < 0:
            fate = f"was killed by signal {-status} ({signal.strsignal(-status)})"
            fix = "check its executor's log and memory"
        else:
            fate, fix = f"exited with status {status}", f"its executor's log has what {python} said"
        who = f"rank {rank} ({socket.gethostname()})"
        return _failure.blame(rank, f"{who} {fate} before the function returned; {fix}")
    return found
