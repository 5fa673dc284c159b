"""Process sets, and how a call finds its way from one to the extension."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from halay._native import Group, publish_leader
from halay._order import Numbered, Order
from halay.exceptions import _refusal

NOT_INITIALIZED = "Halay is not initialized, or has been shut down; call init() first"


class Channel:
    """A process set that this rank is in."""

    def __init__(self, group: Group, ranks: list[int]) -> None:
        self.group = group
        self.ranks = ranks
        self.size = len(ranks)
        self.count_anew()
        self._swap: dict[int, int] = {}
        self.rank = group.rank

    def count_anew(self) -> None:
        """Numbers the calls that have no name from 0."""
        self.order = Order()

    def lead(self, leader: int) -> None:
        """Has `leader` swap places with the global set's first member, as a rank and as a root."""
        publish_leader(leader)
        self._swap = {0: leader, leader: 0}
        self.rank = self._swap.get(self.group.rank, self.group.rank)

    def call(self, operation: str, name: str | None) -> AbstractContextManager[str | Numbered]:
        """Gives the name for one call. Check its arguments and submit it within the block."""
        return self.order if name is None else nullcontext(f"{operation}.{name}")

    def root(self, root_rank: int) -> int:
        """The place in the group of a global rank."""
        try:
            place = self.ranks.index(operator.index(root_rank))
        except ValueError:
            message = f"root_rank is {root_rank}, but the process set has the ranks {self.ranks}"
            raise ValueError(message) from None
        return self._swap.get(place, place)


class ProcessSet:
    """A subset of the ranks that makes collective calls among itself.

    Make it from a list of global ranks or from an mpi4py communicator. Before using it, register it
    on all ranks with `init` or `add_process_set`. A set ends with `shutdown`, and when an elastic
    job changes its ranks.
    """

    def __init__(self, ranks_or_comm: Iterable[int] | Any) -> None:
        self.process_set_id: int | None = None
        """The number that the set got when it was registered, or None if it is not registered."""
        self.ranks: list[int] | None = None
        """The members' global ranks, in order. With a communicator, None until registered."""
        self.mpi_comm: Any = None
        """The communicator that the set was made from, if any."""
        self._channel: Channel | None = None
        if hasattr(ranks_or_comm, "Get_rank"):
            self.mpi_comm = ranks_or_comm
            return
        try:
            self.ranks = sorted(map(operator.index, ranks_or_comm))
        except TypeError:
            message = f"a process set takes ranks or an mpi4py communicator, not {ranks_or_comm!r}"
            raise ValueError(message) from None

    def size(self) -> int | None:
        """The number of members, or None if the set is not registered."""
        return None if self.process_set_id is None else len(self.ranks or ())

    def rank(self) -> int | None:
        """This rank's place in the set, or None if the set is not registered."""
        return None if self.process_set_id is None else channel_of(self).rank

    def included(self) -> bool | None:
        """Whether this rank is a member, or None if the set is not registered."""
        return None if self.process_set_id is None else self._channel is not None

    def _key(self) -> list[int] | None:
        """How an operation in a graph names it. An id may be used again for other ranks."""
        return None if self is global_process_set else self.ranks or []

    def __repr__(self) -> str:
        return (
            f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks}, "
            f"mpi_comm={self.mpi_comm})"
        )

    def __deepcopy__(self, memo: object) -> ProcessSet:
        """A copy of a model or an optimizer talks to the same ranks."""
        return self

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Links cannot be stored, so any set but the global one comes back unregistered."""
        return "global_process_set" if self is global_process_set else (ProcessSet, (self.ranks,))


global_process_set = ProcessSet([])
"""The process set of all ranks, which calls use by default."""


def channel_of(process_set: ProcessSet) -> Channel:
    """Where the calls on a set go, or else the reason why this rank can make none."""
    channel = process_set._channel
    if channel is not None:
        return channel
    if global_process_set._channel is None:
        raise _refusal(NOT_INITIALIZED)
    if process_set.process_set_id is None:
        raise ValueError(f"{process_set} is not registered; give it to init or add_process_set")
    rank = global_process_set._channel.rank
    raise ValueError(f"rank {rank} is not a member of {process_set}; check included() first")
