"""Two ranks under `halay run`, on GPUs 1 and 2 of the double."""

import emulation
import pytest
import torch
import torch.distributed as dist
from replicas import RANK

import halay.torch  # noqa: F401


@pytest.fixture(autouse=True, scope="session")
def group():
    torch.cuda.set_device(RANK + 1)
    dist.init_process_group("halay")
    yield
    dist.destroy_process_group()


@pytest.fixture(autouse=True)
def no_other_gpu_is_opened():
    yield
    emulation.hold_nccl(False)
    torch.cuda.synchronize()
    assert emulation.count(emulation.OPENED_GPUS) == 1 << (RANK + 1)
