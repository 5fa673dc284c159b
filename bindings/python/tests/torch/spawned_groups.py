"""Groups that meet through a file, in processes that torch.multiprocessing starts."""

import os
import sys

import torch
import torch.distributed as dist

import halay.torch  # noqa: F401


def total(group=None):
    tensor = torch.tensor([dist.get_rank() + 1])
    dist.all_reduce(tensor, group=group)
    return tensor.item()


def run(rank):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", HOME=sys.argv[1])
    store = dist.FileStore(f"{sys.argv[1]}/store", 2)
    for default, other in (("halay", None), ("halay", None), ("gloo", "halay")):
        dist.init_process_group(default, store=store, rank=rank, world_size=2)
        assert (total(), total(dist.new_group(backend=other))) == (3, 3)
        dist.destroy_process_group()
    # It exits with a group open and a call that can never finish.
    dist.init_process_group("halay", store=store, rank=rank, world_size=2)
    dist.irecv(torch.empty(1), 1 - rank)
    dist.barrier()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(run, nprocs=2, start_method="fork")
