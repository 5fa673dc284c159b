"""Times PCCL summing float32 in 8 bits; one JSON line per size.

    MASTER_ADDR=node1 mpirun -x MASTER_ADDR ... python pccl_allreduce.py BYTES...

Open MPI only starts the ranks. The faster of PCCL's two quantisers counts.
"""

import json
import os
import socket
import sys
import time

import numpy as np
import pccl

PORT = 48148
CALLS = 3
QUANTISERS = (pccl.QuantizationAlgorithm.MIN_MAX, pccl.QuantizationAlgorithm.ZERO_POINT_SCALE)
RANK, RANKS = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE"))


def slowest(world: pccl.Communicator, seconds: float) -> float:
    """The largest value over all ranks, and so also a barrier."""
    values = np.full(RANKS, seconds)
    world.all_reduce(values, values, op=pccl.ReduceOp.MAX)
    return float(values[0])


def measure(world: pccl.Communicator, size: int, quantiser: pccl.QuantizationAlgorithm) -> float:
    data = (np.arange(size // 4) % 61).astype(np.float32)
    total = np.empty_like(data)
    options = pccl.QuantizationOptions(pccl.DataType.UINT8, quantiser)
    world.all_reduce(data, total, op=pccl.ReduceOp.SUM, quantization_options=options)
    slowest(world, 0)
    start = time.perf_counter()
    for _ in range(CALLS):
        world.all_reduce(data, total, op=pccl.ReduceOp.SUM, quantization_options=options)
    seconds = slowest(world, time.perf_counter() - start)
    # Each hop of its ring may lose a step, which is a 255th of the range.
    if not np.allclose(total, RANKS * data, atol=RANKS * RANKS * 61 / 255):
        raise SystemExit(f"pccl_allreduce: rank {RANK}: wrong result")
    return seconds / CALLS


def main() -> None:
    if RANK == 0:
        master = pccl.MasterNode(f"0.0.0.0:{PORT}")
        master.run()
    world = pccl.Communicator(f"{socket.gethostbyname(os.environ['MASTER_ADDR'])}:{PORT}")
    world.connect(n_attempts=20)
    while world.get_attribute(pccl.Attribute.GLOBAL_WORLD_SIZE) < RANKS:
        world.update_topology()
    for size in map(int, sys.argv[1:]):
        seconds = min(measure(world, size, quantiser) for quantiser in QUANTISERS)
        if RANK == 0:
            print(json.dumps({"ranks": RANKS, "bytes": size, "time_us": seconds * 1e6}), flush=True)
    del world
    if RANK == 0:
        time.sleep(1)  # the others need the master until they have left
        master.interrupt()


if __name__ == "__main__":
    main()
