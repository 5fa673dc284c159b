"""How a function's failure on Ray or Spark ends the job, and is told to the driver."""

from __future__ import annotations

import os
import socket
import traceback

from halay import _basics, _uncaught
from halay.exceptions import HalayError

# How long an error that only follows from another rank's is held back, so that the cause is told.
CAUSE_WAIT_SECONDS = 3.0


def end_job(error: BaseException) -> HalayError:
    """Fails the other ranks' calls, and returns an error whose text has the traceback."""
    if "HALAY_RANK" in os.environ:
        rank: int | None = int(os.environ["HALAY_RANK"])
    else:
        rank = _basics.rank() if _basics.is_initialized() else None
    summary = traceback.format_exception_only(type(error), error)[-1].strip()
    for world in list(_uncaught.worlds):
        world.abort(summary)
    who = f"worker {os.environ.get('HALAY_WORKER')}" if rank is None else f"rank {rank}"
    lines = traceback.format_exception(type(error), error, error.__traceback__)
    failure = blame(rank, f"{who} ({socket.gethostname()}) raised an exception:\n{''.join(lines)}")
    cause: BaseException | None = error
    # A framework may have raised an error of its own from Halay's.
    while cause is not None and not isinstance(cause, HalayError):
        cause = cause.__cause__
    if cause is not None:
        failure.kind, failure.rank = cause.kind, cause.rank
    return failure


def blame(rank: int | None, text: str) -> HalayError:
    error = HalayError(text.rstrip())
    error.rank = rank
    return error


def may_follow_from_another(failure: HalayError) -> bool:
    """Whether one of Halay's own calls failed, and not the function or its process."""
    return failure.kind is not None
