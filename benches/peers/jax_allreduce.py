"""Times a float32 mean on two JAX processes, and prints a JSON line for each size and form.

    jax_allreduce.py gloo   # jax.lax.pmean, on JAX's own Gloo collectives
    jax_allreduce.py halay  # halay.jax.allreduce

The form "dispatched" is a compiled function of one call, with a wait for each result. "looped" is a
compiled loop of calls, which leaves out what JAX takes to start a program.

It starts its own processes. JAX's coordinator listens on every interface, so it runs only in a
network namespace that has nothing but loopback. The time is the median over REPEATS.
"""

from __future__ import annotations

import json
import multiprocessing
import os
import secrets
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from loopback import free_addresses, require_only_loopback, run_to_end

RANKS = 2
CALLS = {64 << 10: 200, 16 << 20: 10}
"""For each size in bytes, those in one repeat."""

Way = tuple[Callable[[Any], Any], Callable[[Any], Any], Callable[[Any], Any]]
"""The mean, what compiles a function of it, and what places this rank's array."""


def gloo(jax: Any, address: str, rank: int) -> Way:
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(address, RANKS, rank, cluster_detection_method="deactivate")
    mesh, rows = jax.sharding.Mesh(jax.devices(), "ranks"), jax.P("ranks")

    def compiled(function: Any) -> Any:
        how = {"mesh": mesh, "in_specs": rows, "out_specs": rows, "check_vma": False}
        return jax.jit(jax.shard_map(function, **how))

    def place(own: Any) -> Any:
        return jax.make_array_from_process_local_data(jax.NamedSharding(mesh, rows), own)

    return lambda x: jax.lax.pmean(x, "ranks"), compiled, place


def halay(jax: Any, address: str, rank: int) -> Way:
    import halay.jax as hvd

    os.environ.update(HALAY_RANK=str(rank), HALAY_SIZE=str(RANKS), HALAY_COORDINATOR=address)
    hvd.init()
    return hvd.allreduce, jax.jit, jax.numpy.asarray


WAYS = {way.__name__: way for way in (gloo, halay)}


def work(address: str, rank: int) -> None:
    import jax

    mean, compiled, place = WAYS[sys.argv[1]](jax, address, rank)
    for size, calls in CALLS.items():
        pattern = (np.arange(size // 4) % 61).astype(np.float32)
        own = place(pattern + 2 * rank)
        loop = compiled(lambda x, n=calls: jax.lax.fori_loop(0, n, lambda _, y: mean(y), x))
        for form, function, runs in (("dispatched", compiled(mean), calls), ("looped", loop, 1)):
            seconds = []
            # The first repeat compiles and connects.
            for _ in range(1 + int(os.getenv("REPEATS", "7"))):
                start = time.perf_counter()
                for _ in range(runs):
                    result = function(own).block_until_ready()
                seconds.append((time.perf_counter() - start) / calls)
            if not np.array_equal(result.addressable_data(0), pattern + 1):
                sys.exit(f"jax_allreduce: rank {rank} has a wrong result")
            if rank == 0:
                row = {"library": f"JAX {jax.__version__}", "ranks": RANKS, "bytes": size}
                time_us = statistics.median(seconds[1:]) * 1e6
                print(json.dumps({**row, "form": form, "time_us": time_us}), flush=True)


def main() -> None:
    if len(sys.argv) != 2 or sys.argv[1] not in WAYS:
        sys.exit(__doc__)
    require_only_loopback()
    os.environ["HALAY_SECRET"] = secrets.token_hex(16)
    (address,), context = free_addresses(1), multiprocessing.get_context("spawn")
    run_to_end([context.Process(target=work, args=(address, rank)) for rank in range(RANKS)])


if __name__ == "__main__":
    main()
