"""What the tests that run on every rank share. Importing it joins the job."""

import contextlib

import torch
from torch import nn
from torch.testing import assert_close

import halay.torch as hvd

hvd.init()
RANK, SIZE = hvd.rank(), hvd.size()
RANKS = range(SIZE)
TOTAL = sum(rank + 1 for rank in RANKS)


def noise(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def mine(*shape, dtype=torch.float32):
    """Filled with this rank's number, from 1."""
    return torch.full(shape, RANK + 1).to(dtype)


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2)).double()


def loss(model, step=0, ranks=(RANK,)):
    """The mean loss on the batches of some ranks."""
    batch = torch.cat([noise(100 * step + rank, 3, 4) for rank in ranks])
    return model(batch).square().mean()


def distributed(model, kind=torch.optim.SGD, **options):
    optimizer = kind(model.parameters(), lr=0.1)
    return hvd.DistributedOptimizer(optimizer, model.named_parameters(), **options)


def train(model, optimizer, steps=3, ranks=(RANK,)):
    for step in range(steps):
        optimizer.zero_grad()
        loss(model, step, ranks).backward()
        optimizer.step()
    return model


def alone(kind=torch.optim.SGD, steps=3, ranks=RANKS, lr=0.1, seed=0):
    """One process with the combined batch."""
    model = network(seed)
    return train(model, kind(model.parameters(), lr=lr), steps, ranks)


def assert_same_weights(model, expected, **tolerances):
    assert_close(list(model.parameters()), list(expected.parameters()), **tolerances)


def assert_values(tensor, expected):
    assert_close(tensor, torch.as_tensor(expected).to(tensor.dtype).expand_as(tensor))


@contextlib.contextmanager
def process_set(ranks):
    chosen = hvd.add_process_set(ranks)
    yield chosen
    hvd.remove_process_set(chosen)
