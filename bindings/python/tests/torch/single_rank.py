"""What holds before `init`, after `shutdown`, and on a single rank."""

import pytest
import torch
from torch import nn

import halay.torch as hvd

for _ in range(2):
    with pytest.raises(hvd.HorovodInternalError, match="not initialized"):
        hvd.allreduce(torch.ones(1))
    hvd.init()

    # With no hooks, nothing counts the passes.
    weight = nn.Parameter(torch.zeros(1))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1), op=hvd.Adasum)
    for _ in range(3):
        weight.backward()
    with optimizer.skip_synchronize():
        optimizer.step()
    assert weight.item() == -3

    batch = torch.randn(4, 2)
    assert torch.equal(hvd.SyncBatchNorm(2)(batch), nn.BatchNorm1d(2)(batch))
    hvd.shutdown()
