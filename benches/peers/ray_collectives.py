"""Times `ray.util.collective` summing a float32 tensor on two actors; one JSON line per size.

    ray_collectives.py gloo|halay [BYTES...]  # the default is 64 KiB and 16 MiB

It starts its own Ray, which listens on every interface and may look for a cloud's metadata, so it
runs only in a network namespace that has nothing but loopback.

The time is the median, over REPEATS bursts, of the slower actor's mean call. The bursts are those
of gloo_allreduce.py, and every element is checked after each.
"""

from __future__ import annotations

import json
import os
import statistics
import sys
import tempfile
import time

import ray
import torch
from loopback import require_only_loopback
from ray.util import collective

RANKS = 2
SIZES = [64 << 10, 16 << 20]
FEWEST_CALLS = 3
# Each call multiplies the data by the rank count.
MOST_CALLS = 28
REPEAT_BYTES = 28 << 20


class Rank:
    def join(self, rank: int, backend: str) -> None:
        if backend == "halay":
            from halay.ray.collective import register

            register()
        torch.set_num_threads(1)
        collective.init_collective_group(RANKS, rank, backend)

    def measure(self, size: int, repeats: int) -> float:
        pattern = (torch.arange(size // 4) % 61).float()
        data = torch.empty_like(pattern)
        burst(pattern, data, 2)  # connections and page faults
        calls = max(FEWEST_CALLS, min(REPEAT_BYTES // size, MOST_CALLS))
        return statistics.median_high(burst(pattern, data, calls) for _ in range(repeats))


def slowest(seconds: float) -> float:
    """The largest value over all ranks, and so also a barrier."""
    mine = torch.tensor([seconds], dtype=torch.float64)
    collective.allreduce(mine, op=collective.types.ReduceOp.MAX)
    return float(mine)


def burst(pattern: torch.Tensor, data: torch.Tensor, calls: int) -> float:
    """Fills `data`, times `calls` calls, and checks every element. Returns seconds for one."""
    torch.add(pattern, collective.get_rank() + 1, out=data)
    # A rank that sleeps in the first wakes late.
    slowest(0.0)
    slowest(0.0)
    start = time.perf_counter()
    for _ in range(calls):
        collective.allreduce(data)
    seconds = slowest(time.perf_counter() - start)
    if not torch.equal(data, (pattern + (RANKS + 1) / 2) * float(RANKS**calls)):
        raise RuntimeError(f"ray_collectives: rank {collective.get_rank()} has a wrong result")
    return seconds / calls


def report(backend: str, sizes: list[int]) -> None:
    actors = [ray.remote(Rank).remote() for _ in range(RANKS)]
    ray.get([actor.join.remote(rank, backend) for rank, actor in enumerate(actors)])
    for size in sizes:
        repeats = int(os.getenv("REPEATS", "7"))
        seconds = max(ray.get([actor.measure.remote(size, repeats) for actor in actors]))
        row = {
            "library": f"{backend.capitalize()} in Ray {ray.__version__}",
            "ranks": RANKS,
            "bytes": size // 4 * 4,
            "time_us": round(seconds * 1e6, 3),
        }
        print(json.dumps(row), flush=True)


def main() -> None:
    backend, *sizes = sys.argv[1:] or [""]
    if backend not in ("gloo", "halay") or not all(s.isdecimal() and int(s) >= 4 for s in sizes):
        sys.exit(__doc__)
    require_only_loopback()
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", GLOO_SOCKET_IFNAME="lo")
    # Ray would save a token in the home directory.
    os.environ["RAY_AUTH_TOKEN"] = os.urandom(16).hex()
    with tempfile.TemporaryDirectory() as directory:
        ray.init(
            address="local",
            num_cpus=RANKS,
            include_dashboard=False,
            log_to_driver=False,
            object_store_memory=100 << 20,
            _node_ip_address="127.0.0.1",
            _temp_dir=directory,
        )
        try:
            report(backend, list(map(int, sizes)) or SIZES)
        finally:
            ray.shutdown()


if __name__ == "__main__":
    main()
