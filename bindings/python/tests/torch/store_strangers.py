"""Reading PyTorch's store is not enough to join, and an earlier attempt's entries do no harm."""

import multiprocessing
import os
import sys

import pytest
import torch
import torch.distributed as dist

import halay.torch

FOLDER = sys.argv[1]


def join(rank, **variables):
    os.environ.update(variables)
    # It outlives each group, as torchrun's does.
    store = dist.FileStore(f"{FOLDER}/store", -1)
    dist.init_process_group("halay", store=store, rank=rank, world_size=2)
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total.item() == 2
    dist.destroy_process_group()


def be_refused(rank, **variables):
    with pytest.raises(halay.HalayError, match="the secrets differ"):
        join(rank, **variables)


def start(work, rank, **variables):
    process = multiprocessing.get_context("fork").Process(
        target=work, args=[rank], kwargs=variables, daemon=True
    )
    process.start()
    return process


def finish(*processes):
    for process in processes:
        process.join()
        assert process.exitcode == 0


os.environ.update(HOME=f"{FOLDER}/own", HALAY_START_TIMEOUT="60")
first = start(join, 0)
finish(start(be_refused, 1, HOME=f"{FOLDER}/other"))
finish(start(be_refused, 1, HALAY_SECRET="a secret of its own"))
finish(start(join, 1), first)
# Each of torchrun's agents counts restarts alone.
finish(start(join, 1, TORCHELASTIC_RESTART_COUNT="1"), start(join, 0))
