"""The time of each call of torch.distributed, on Gloo or on Halay.

    torchrun --nproc-per-node 2 distributed_calls.py gloo|halay BYTES... [CALL...]

A round trip is a send and a receive between ranks 0 and 1. Across hosts, Gloo needs
GLOO_SOCKET_IFNAME.
"""

import json
import sys
import time
from typing import Callable

import torch
import torch.distributed as dist

import halay.torch  # noqa: F401

SECONDS_FOR_EACH = 0.25


def seconds_each(call: Callable[[], object], count: int) -> float:
    dist.barrier()
    began = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - began) / count


def round_trip(tensor: torch.Tensor) -> None:
    for step in {0: (dist.send, dist.recv), 1: (dist.recv, dist.send)}.get(rank, ()):
        step(tensor, 1 - rank)


def time_calls(length: int) -> None:
    part = torch.zeros(length // 4 // size)
    whole, other = part.repeat(size), part.repeat(size)
    calls = {
        "all_reduce": lambda: dist.all_reduce(whole),
        "all_gather": lambda: dist.all_gather_into_tensor(whole, part),
        "reduce_scatter": lambda: dist.reduce_scatter_tensor(part, whole),
        "all_to_all": lambda: dist.all_to_all_single(other, whole),
        "broadcast": lambda: dist.broadcast(whole, 0),
        "round_trip": lambda: round_trip(whole),
    }
    for name in chosen or calls:
        call = calls[name]
        count = torch.tensor([max(3, min(3000, int(SECONDS_FOR_EACH / seconds_each(call, 4))))])
        dist.broadcast(count, 0)
        time_us = seconds_each(call, int(count)) * 1e6
        if rank == 0:
            print(json.dumps({"call": name, "bytes": length, "time_us": time_us}))


torch.set_num_threads(1)
dist.init_process_group(sys.argv[1])
rank, size = dist.get_rank(), dist.get_world_size()
chosen = [argument for argument in sys.argv[2:] if not argument.isdigit()]
for argument in filter(str.isdigit, sys.argv[2:]):
    time_calls(int(argument))
dist.destroy_process_group()
