"""The job that this process is a rank of. Horovod's interface has one for the whole process."""

from __future__ import annotations

import atexit
import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any

from halay import _uncaught
from halay._native import Failure, Member, publish_set
from halay._objects import gather_objects
from halay._process_sets import (
    NOT_INITIALIZED,
    Channel,
    ProcessSet,
    channel_of,
    global_process_set,
)


class Job:
    """One `init`, which in an elastic job goes through many worlds."""

    def __init__(self, member: Member, ranks: list[int] | None) -> None:
        self.member = member
        self.is_elastic = member.is_elastic()
        self.sets: dict[int, ProcessSet] = {}
        self._chosen_ranks = ranks
        self._enter_world()

    def add(self, process_set: ProcessSet) -> None:
        """All ranks make this call."""
        if process_set.process_set_id is not None:
            raise ValueError(f"{process_set} is registered already")
        everyone = channel_of(global_process_set)
        if process_set.mpi_comm is not None:
            # Every part of a split communicator has members, so each rank has its own in mind.
            ranks = sorted(process_set.mpi_comm.allgather(everyone.rank))
        else:
            ranks = list(process_set.ranks or ())
            _check_alike(ranks, "add_process_set")
        if not ranks or len(set(ranks)) < len(ranks) or ranks[0] < 0 or ranks[-1] >= everyone.size:
            raise ValueError(
                f"{ranks} is no process set; list some of the ranks 0 to {everyone.size - 1}, once"
            )
        if any(other.ranks == ranks for other in self.sets.values()):
            raise ValueError(f"there is a process set of the ranks {ranks} already; use that one")
        in_world = everyone.group.ranks
        group = self.world.process_set(sorted(in_world[rank] for rank in ranks))
        number = next(number for number in itertools.count() if number not in self.sets)
        self._register(process_set, number, ranks, Channel(group, ranks) if group else None)

    def remove(self, process_set: ProcessSet) -> bool:
        """All ranks make this call."""
        number, channel = process_set.process_set_id, process_set._channel
        if not number or self.sets.get(number) is not process_set:
            return False
        _check_alike(number, "remove_process_set")
        self._forget(number)
        if channel is not None:
            channel.group.remove()
        return True

    def regroup(self, cause: Failure | None) -> None:
        """Moves to the next world. Process sets do not come along."""
        for finish in before_leaving:
            finish()
        self.member.regroup(cause)
        self._forget_all()
        self._enter_world()

    def close(self) -> None:
        for finish in before_leaving:
            finish()
        self._forget_all()
        self.world.shutdown()

    def _enter_world(self) -> None:
        self.world = self.member.world()
        _uncaught.watch(self.world)
        chosen = self._chosen_ranks
        group = self.world.everyone() if chosen is None else self.world.process_set(sorted(chosen))
        if group is None:
            rank = self.world.everyone().rank
            raise ValueError(f"rank {rank} is not in comm={chosen}; give it a list that it is in")
        ranks = list(range(group.size))
        self._register(global_process_set, 0, ranks, Channel(group, ranks))

        all_hosts = self.world.hosts
        hosts = [all_hosts[rank] for rank in group.ranks]
        ranks_on: dict[int, list[int]] = {}
        for rank, host in enumerate(hosts):
            ranks_on.setdefault(host, []).append(rank)
        neighbours = ranks_on[hosts[group.rank]]
        self.local_rank, self.local_size = neighbours.index(group.rank), len(neighbours)
        across = [ranks[self.local_rank] for ranks in ranks_on.values() if ranks[self.local_rank :]]
        self.cross_rank, self.cross_size = across.index(group.rank), len(across)
        self.is_homogeneous = len({len(ranks) for ranks in ranks_on.values()}) == 1
        if self.is_elastic:
            # Scripts pick a GPU by it, so it must not change when a neighbour is lost.
            self.local_rank = int(os.environ.get("HALAY_LOCAL_RANK", self.local_rank))
        for notify in after_entering:
            notify(self)

    def _register(
        self, process_set: ProcessSet, number: int, ranks: list[int], channel: Channel | None
    ) -> None:
        process_set.process_set_id, process_set.ranks = number, list(ranks)
        process_set._channel = channel
        self.sets[number] = process_set
        publish_set(process_set._key(), channel.group if channel else None)

    def _forget(self, number: int) -> None:
        process_set = self.sets.pop(number)
        publish_set(process_set._key(), None)
        process_set.process_set_id = process_set._channel = None

    def _forget_all(self) -> None:
        _uncaught.worlds.discard(self.world)
        for number in list(self.sets):
            self._forget(number)


running: Job | None = None
before_leaving: list[Callable[[], None]] = []
"""For a framework that may still be making calls in the world when the program is through."""
after_entering: list[Callable[[Job], None]] = []
"""For whoever must know this rank's place in each new world."""


def current() -> Job:
    if running is None:
        raise ValueError(NOT_INITIALIZED)
    return running


def start(comm: Any, process_sets: Sequence[ProcessSet]) -> None:
    global running
    if hasattr(comm, "Get_rank"):
        job = Job(Member((comm.Get_rank(), comm.Get_size(), comm.bcast)), None)
        global_process_set.mpi_comm = comm
    else:
        ranks = None if comm is None else ProcessSet(comm).ranks
        job = Job(Member(), ranks or None)
    running = job
    atexit.unregister(stop)
    atexit.register(stop)
    try:
        for process_set in process_sets:
            if process_set is not global_process_set:
                job.add(process_set)
    except BaseException:
        stop()
        raise


def stop() -> None:
    global running
    job, running = running, None
    global_process_set.mpi_comm = None
    if job is not None:
        job.close()


def _check_alike(argument: object, call: str) -> None:
    arguments = gather_objects(argument, channel_of(global_process_set), call)
    for rank, other in enumerate(arguments):
        if other != arguments[0]:
            raise ValueError(
                f"{call} has {arguments[0]} on rank 0 but {other} on rank {rank}; all ranks must "
                "make the same call"
            )
