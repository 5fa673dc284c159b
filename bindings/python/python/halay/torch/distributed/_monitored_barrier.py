"""A barrier whose error names the ranks that did not come. It leaves the group usable.

Each rank reports to rank 0, which answers whether all did. Programs look for the errors' opening
words, which are Gloo's.
"""

from __future__ import annotations

import time

import numpy as np

from halay._native import Handle
from halay.torch.distributed._calls import Calls
from halay.torch.distributed._polling import poll

# The program's own tags lie below.
_FIRST_TAG = 2**32
_LONGEST_PAUSE_S = 0.01


def monitored_barrier(calls: Calls, number: int, seconds: float, wait_all_ranks: bool) -> None:
    group, tag, within = calls.group, _FIRST_TAG + number, f"in {seconds * 1000:.0f} ms"
    if calls.rank != 0:
        verdict = np.zeros(1, np.uint8)
        try:
            group.send(np.empty(0, np.uint8), 0, tag)
            group.receive(verdict, 0, tag).wait()
            cause = "" if verdict[0] else "not all ranks came in time, and its error names them"
        except RuntimeError as error:
            cause = str(error)
        if cause:
            raise RuntimeError(
                f"Rank {calls.rank} successfully reached monitoredBarrier, but received errors "
                f"while waiting for send/recv from rank 0 of {calls.label}: {cause}"
            )
        return

    others, deadline = range(1, calls.size), time.monotonic() + seconds
    reports = [group.receive(np.empty(0, np.uint8), rank, tag) for rank in others]
    missing = [rank for rank, report in zip(others, reports) if not _comes_by(report, deadline)]
    has_passed = seconds > 0 and not missing
    answers = [group.send(np.full(1, has_passed, np.uint8), rank, tag) for rank in others]
    for rank, answer in zip(others, answers):
        if answer is not None and rank not in missing:
            answer.wait()
    if seconds <= 0:
        raise RuntimeError(f"Rank 0 timed out in monitoredBarrier {within}; give it a timeout")
    if missing:
        who = f"Ranks {', '.join(map(str, missing))}" if wait_all_ranks else f"Rank {missing[0]}"
        raise RuntimeError(
            f"{who} failed to pass monitoredBarrier {within}, in {calls.label}; see where each "
            "rank is with `halay status`"
        )


def _comes_by(report: Handle, deadline: float) -> bool:
    """It polls, since a wait would start the group's own timeout, which ends the job."""
    if not poll(report.is_done, deadline, _LONGEST_PAUSE_S):
        return False
    try:
        report.wait()
    except RuntimeError:
        return False
    return True
