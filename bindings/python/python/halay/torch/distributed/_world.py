"""A world of Halay's that groups of `torch.distributed` are made in, and what they have carried."""

from __future__ import annotations

import os
import weakref

from halay import _uncaught
from halay._native import Member, OrderedGroup, World
from halay.torch.distributed._worker import Worker

_open_groups: set[OrderedGroup] = set()
_totals_of_closed = {"calls": 0, "bytes": 0}


def counters() -> dict[str, int]:
    """Returns the `calls` that Halay's groups have completed here, and their inputs' `bytes`."""
    totals = dict(_totals_of_closed)
    for group in list(_open_groups):
        _add(totals, group)
    return totals


class OwnedWorld:
    """It ends with its last group, or at exit. PyTorch 2.1 tells a group of neither."""

    def __init__(self, member: Member) -> None:
        self.world = member.world()
        self._workers: weakref.WeakSet[Worker] = weakref.WeakSet()
        self._groups: set[OrderedGroup] = set()
        parts = self.world, self._workers, self._groups, os.getpid()
        self.close = weakref.finalize(self, _close, *parts)
        _uncaught.watch(self.world)

    def worker(self, name: str) -> Worker:
        worker = Worker(name)
        self._workers.add(worker)
        return worker

    def add(self, group: OrderedGroup) -> None:
        self._groups.add(group)
        _open_groups.add(group)

    def release(self, group: OrderedGroup) -> None:
        if group in self._groups:
            self._groups.remove(group)
            _retire(group)
            group.release()


def _close(
    world: World, workers: weakref.WeakSet[Worker], groups: set[OrderedGroup], pid: int
) -> None:
    if os.getpid() != pid:
        return
    _uncaught.worlds.discard(world)
    try:
        world.shutdown()
    finally:
        while groups:
            _retire(groups.pop())
        for worker in list(workers):
            worker.join()


def _retire(group: OrderedGroup) -> None:
    _open_groups.discard(group)
    _add(_totals_of_closed, group)


def _add(totals: dict[str, int], group: OrderedGroup) -> None:
    for name, count in zip(totals, group.counters()):
        totals[name] += count
