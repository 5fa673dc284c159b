"""The exceptions that Halay raises, besides ValueError for arguments that it refuses."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from halay._native import Failure

__all__ = ["HalayError", "HorovodInternalError", "HostsUpdatedInterrupt"]


class HalayError(RuntimeError):
    """A call failed. The text names the rank, the cause and the fix."""

    kind: str | None = None
    """The class of the failure, such as "Mismatch" or "PeerLost". `docs/library.md` lists all."""
    rank: int | None = None
    """The rank at fault, where there is a single one."""
    _failure: Failure | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args, {"kind": self.kind, "rank": self.rank}


HorovodInternalError = HalayError
"""Horovod's name for `HalayError`. The two are the same class."""


class HostsUpdatedInterrupt(RuntimeError):
    """Hosts have joined an elastic job or left it. `elastic.run` catches this exception.

    `skip_sync` has no effect: Halay always syncs the state.
    """

    def __init__(self, skip_sync: bool = False) -> None:
        super().__init__(skip_sync)
        self.skip_sync = skip_sync

    def __str__(self) -> str:
        return "the job's hosts have changed; let elastic.run catch this"


def _exception_for(failure: Failure) -> Exception:
    """The extension raises what this returns."""
    if failure.kind == "InvalidCall":
        return ValueError(failure.message)
    # Scripts written for Horovod look for this first word.
    heading = "Mismatched calls: " if failure.kind == "Mismatch" else ""
    error = HalayError(heading + failure.message)
    error.kind, error.rank, error._failure = failure.kind, failure.rank, failure
    return error


def _refusal(message: str) -> HalayError:
    """For arguments that Horovod answers with its internal error, and not with ValueError."""
    error = HalayError(message)
    error.kind = "InvalidCall"
    return error
