"""A job of fixed size, whose workers last from `start` to `shutdown`."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from halay import _failure, _placement
from halay.exceptions import HalayError
from halay.ray._worker import Function, Setup, WorkerActor, naming


class Layout(NamedTuple):
    """How the workers fill the bundles of a placement group."""

    bundles: int
    workers_per_bundle: int
    strategy: str
    use_current_group: bool


class FixedJob:
    def __init__(self) -> None:
        # By rank.
        self.workers: list[Any] = []
        self._names: list[str] = []
        self._own_group: Any = None

    def start(self, layout: Layout, needs: dict[str, float], timeout: float, setup: Setup) -> None:
        """`needs` are each worker's resources."""
        by_worker = self._place(layout, needs, timeout)
        order = _placement.rank_order(by_worker)
        self.workers = [self.workers[index] for index in order]
        locations = [by_worker[index] for index in order]
        self._names = [f"rank {rank} ({at.address})" for rank, at in enumerate(locations)]

        ports = setup.variables.get("HALAY_PORTS")
        (address,) = self.gather([self.workers[0].reserve_coordinator.remote(locations, ports)])
        shared, secret = setup.variables | {"HALAY_COORDINATOR": address}, secrets.token_hex(32)
        self.gather(
            [
                worker.export.remote(_placement.rank_variables(rank, locations) | shared, secret)
                for rank, worker in enumerate(self.workers)
            ]
        )
        self.gather([worker.create_executable.remote(setup.executable) for worker in self.workers])

    def submit(self, function: Function, log_queue: object = None) -> list[Any]:
        shared = ray.put(function)
        return [worker.execute.remote(shared, log_queue) for worker in self.workers]

    def gather(self, calls: Sequence[Any]) -> list[Any]:
        """The results of one call on each of the first ranks. It waits for none after a failure."""
        pending, results = {call: rank for rank, call in enumerate(calls)}, [None] * len(calls)
        failure = None
        while pending:
            patience = None if failure is None else _failure.CAUSE_WAIT_SECONDS
            ready, _ = ray.wait(list(pending), timeout=patience)
            if not ready:
                break
            rank = pending.pop(ready[0])
            try:
                with naming(self._names[rank], rank):
                    results[rank] = ray.get(ready[0])
            except HalayError as error:
                if not _failure.may_follow_from_another(error):
                    raise
                failure = failure or error
        if failure is not None:
            raise failure
        return results

    def leave(self) -> None:
        """Lets idle workers end the job in order, which completes a timeline."""
        calls = [worker.leave.remote() for worker in self.workers]
        ray.wait(calls, num_returns=len(calls), timeout=_failure.CAUSE_WAIT_SECONDS)

    def kill(self) -> None:
        while self.workers:
            ray.kill(self.workers.pop())
        if self._own_group is not None:
            ray.util.remove_placement_group(self._own_group)
            self._own_group = None

    def _place(self, layout: Layout, needs: dict[str, float], timeout: float) -> list[Any]:
        """Starts the workers, and returns their locations."""
        group = ray.util.get_current_placement_group() if layout.use_current_group else None
        if group is None:
            bundle = {name: amount * layout.workers_per_bundle for name, amount in needs.items()}
            group = ray.util.placement_group([bundle] * layout.bundles, layout.strategy)
            self._own_group = group
        size = layout.bundles * layout.workers_per_bundle
        for index in range(size):
            bundle_index = index // layout.workers_per_bundle if self._own_group else -1
            actor = WorkerActor.options(
                num_cpus=needs["CPU"],
                num_gpus=needs.get("GPU", 0),
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle_index, False),
            )
            self.workers.append(actor.remote())
        self._names = [f"worker {index}" for index in range(size)]
        calls = [worker.locate.remote() for worker in self.workers]
        _, late = ray.wait(calls, num_returns=size, timeout=timeout)
        if late:
            free = {name: ray.available_resources().get(name, 0) for name in needs}
            room = f"the cluster has {free} free" if self._own_group else "it is the current one"
            raise HalayError(
                f"Ray found no room within {timeout} s for {len(late)} of {size} workers with "
                f"{needs} each, in a placement group of {group.bundle_specs}; {room}. Ask for "
                "less, add nodes or raise placement_group_timeout_s"
            )
        return self.gather(calls)
