"""Times PyTorch's Gloo back end summing a float32 buffer in place; one JSON line per size.

    MASTER_ADDR=node1 MASTER_PORT=29500 mpirun -x MASTER_ADDR ... python gloo_allreduce.py BYTES...

Open MPI only starts the ranks. The timing method and REPEATS are those of mpi_collectives.c,
but a repeat's length is set in bytes.
"""

import json
import os
import statistics
import sys
import time

import torch
import torch.distributed as group

FEWEST_CALLS = 3
# Each call multiplies the data by the rank count.
MOST_CALLS = 28
REPEAT_BYTES = 28 << 20


def slowest(seconds: float) -> float:
    """The largest value over all ranks, and so also a barrier."""
    mine = torch.tensor([seconds], dtype=torch.float64)
    group.all_reduce(mine, op=group.ReduceOp.MAX)
    return float(mine)


def burst(pattern: torch.Tensor, data: torch.Tensor, calls: int) -> float:
    """Fills `data`, times `calls` calls, and checks every element. Returns seconds for one."""
    rank, ranks = group.get_rank(), group.get_world_size()
    torch.add(pattern, rank + 1, out=data)
    slowest(0.0)
    start = time.perf_counter()
    for _ in range(calls):
        group.all_reduce(data)
    seconds = slowest(time.perf_counter() - start)
    if not torch.allclose(data, (pattern + (ranks + 1) / 2) * float(ranks**calls)):
        raise SystemExit(f"gloo_allreduce: rank {rank}: wrong result")
    return seconds / calls


def measure(size: int) -> None:
    pattern = (torch.arange(size // 4) % 61).float()
    data = torch.empty_like(pattern)
    burst(pattern, data, 2)  # connections and page faults
    repeats = range(int(os.getenv("REPEATS", "7")))
    calls = max(FEWEST_CALLS, min(REPEAT_BYTES // size, MOST_CALLS))
    seconds = statistics.median_high(burst(pattern, data, calls) for _ in repeats)
    if group.get_rank() == 0:
        row = {
            "library": f"Gloo in PyTorch {torch.__version__}",
            "ranks": group.get_world_size(),
            "bytes": 4 * len(data),
            "time_us": round(seconds * 1e6, 3),
        }
        print(json.dumps(row), flush=True)


def main() -> None:
    rank, ranks = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE"))
    group.init_process_group("gloo", rank=rank, world_size=ranks)
    torch.set_num_threads(1)
    for size in sys.argv[1:]:
        measure(int(size))
    group.destroy_process_group()


if __name__ == "__main__":
    main()
