"""Values that workers send to the `callbacks` of `RayExecutor.run` while it runs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray
from ray.util.queue import Queue
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

__all__ = ["log"]

Callbacks = Sequence[Callable[[Any], object]]

# In a worker, that of the call which it runs.
_queue: Any = None


def log(info_dict: object) -> None:
    """Has the driver call each callback with `info_dict`. With no callbacks it does nothing."""
    if _queue is not None:
        _queue.put((info_dict,))


@contextlib.contextmanager
def _delivering_to(callbacks: Callbacks | None) -> Iterator[Any]:
    """Gives the queue for the workers. All that they logged is delivered before the block ends."""
    if not callbacks:
        yield None
        return
    # Any other node of an elastic job may be lost.
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    queue = Queue(actor_options={"num_cpus": 0, "scheduling_strategy": here})

    def deliver() -> None:
        for (value,) in iter(queue.get, ()):
            for callback in callbacks:
                callback(value)

    with contextlib.ExitStack() as stack:
        stack.callback(queue.shutdown, force=True)
        delivery = stack.enter_context(ThreadPoolExecutor(1)).submit(deliver)
        stack.callback(queue.put, ())
        yield queue
    delivery.result()
