"""Halay's back end beside Gloo, on 3 ranks under `halay run`."""

import os
import socket

import torch
import torch.distributed as dist

import halay.torch  # noqa: F401

RANK = int(os.environ["RANK"])


def total(group=None):
    tensor = torch.tensor([RANK + 1])
    dist.all_reduce(tensor, group=group)
    return tensor.item()


def is_store_open():
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(os.environ["MASTER_PORT"]))) == 0


def check_groups_of(backend):
    # Rank 0 serves the store, and is no member of this one.
    pair = dist.new_group([1, 2], backend=backend)
    assert RANK == 0 or total(pair) == 5
    assert total(dist.new_group(backend=backend)) == 6


os.environ["GLOO_SOCKET_IFNAME"] = "lo"
for _ in range(2):
    dist.init_process_group("halay")
    check_groups_of(None)
    assert (total(), is_store_open()) == (6, False)
    dist.destroy_process_group()

dist.init_process_group("halay")
check_groups_of("gloo")
assert is_store_open()
dist.barrier()
dist.destroy_process_group()

# A new port, since a rank could otherwise reach the old store before rank 0 has closed it.
os.environ["MASTER_PORT"] = os.environ["SECOND_PORT"]
dist.init_process_group("gloo")
check_groups_of("halay")
assert total() == 6
dist.barrier()
dist.destroy_process_group()
