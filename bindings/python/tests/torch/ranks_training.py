"""Fashion-MNIST on any number of ranks, against one process with the combined batch."""

import contextlib
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch_data
from replicas import RANK, SIZE, assert_same_weights
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Subset

import halay.torch as hvd

BATCH, PASSES, STEPS, OVERFLOWING_STEP = 64, 2, 12, 4
IMAGES, LABELS = torch_data.load(Path(os.environ["FASHION_MNIST"]), "t10k").tensors
DATA = torch.utils.data.TensorDataset(
    IMAGES[: BATCH * PASSES * STEPS], LABELS[: BATCH * PASSES * STEPS]
)


class Network(nn.Module):
    """One layer serves only the first image of a batch, so most ranks make no use of it."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.body, self.head, self.rare = nn.Linear(784, 32), nn.Linear(32, 10), nn.Linear(32, 10)

    def forward(self, images, has_first):
        hidden = self.body(images).tanh()
        scores = self.head(hidden)
        return torch.cat([scores[:1] + self.rare(hidden[:1]), scores[1:]]) if has_first else scores


class Scaler:
    """Loss scaling for PyTorch 2.1, whose GradScaler needs a GPU."""

    def __init__(self):
        self.factor, self.skipped = 1024.0, False

    def scale(self, loss):
        return loss * self.factor

    def unscale_(self, optimizer):
        for parameter in optimizer.param_groups[0]["params"]:
            self.skipped |= not parameter.grad.div_(self.factor).isfinite().all()

    def step(self, optimizer):
        if not self.skipped:
            optimizer.step()

    def update(self):
        self.factor, self.skipped = self.factor / (1 + self.skipped), False

    def get_scale(self):
        return self.factor


HAS_SCALER = hasattr(torch.amp, "GradScaler")


def make_scaler():
    return torch.amp.GradScaler("cpu", init_scale=1024.0) if HAS_SCALER else Scaler()


def train(way):
    """Has two optimizers, schedulers, accumulation, clipping, loss scaling and forked loaders."""
    rank, size = (0, 1) if way == "alone" else (RANK, SIZE)
    model = network = Network(seed=rank)
    optimizers = [
        torch.optim.SGD(network.body.parameters(), lr=0.2, momentum=0.9),
        torch.optim.Adam([*network.head.parameters(), *network.rare.parameters()], lr=0.01),
    ]
    if way == "horovod":
        hvd.broadcast_parameters(network.state_dict(), root_rank=0)
        optimizers = [
            hvd.DistributedOptimizer(o, network.named_parameters(), backward_passes_per_step=PASSES)
            for o in optimizers
        ]
    if way == "ddp":
        model = DistributedDataParallel(network, find_unused_parameters=True)
    schedulers = [torch.optim.lr_scheduler.StepLR(o, 5, gamma=0.5) for o in optimizers]
    share = Subset(DATA, range(rank, len(DATA), size))
    batches = iter(DataLoader(share, BATCH // size, num_workers=1, multiprocessing_context="fork"))
    scaler = make_scaler()

    for step in range(STEPS):
        for number in range(1, PASSES + 1):
            images, labels = next(batches)
            with model.no_sync() if way == "ddp" and number < PASSES else contextlib.nullcontext():
                loss = cross_entropy(model(images, rank == 0), labels) / PASSES
                overflows = step == OVERFLOWING_STEP and rank == size - 1
                scaler.scale(loss * (torch.inf if overflows else 1)).backward()
        for optimizer in optimizers:
            if way == "horovod":
                optimizer.synchronize()
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(network.parameters(), 0.5)
        for optimizer, scheduler in zip(optimizers, schedulers):
            with optimizer.skip_synchronize() if way == "horovod" else contextlib.nullcontext():
                scaler.step(optimizer)
            optimizer.zero_grad()
            scheduler.step()
        scaler.update()
    assert scaler.get_scale() == 512, "exactly one step is skipped"
    return network


@pytest.fixture(scope="module")
def expected():
    network = train("alone")
    assert (network(IMAGES, False).argmax(1) == LABELS).float().mean() > 0.4
    return network


def assert_matches(network, expected):
    assert_same_weights(network, expected, atol=1e-5, rtol=0)
    weights = nn.utils.parameters_to_vector(network.parameters()).detach()
    assert torch.equal(weights, hvd.broadcast(weights, 0))


def test_through_distributed_optimizer(expected):
    assert_matches(train("horovod"), expected)


def test_through_ddp(expected):
    dist.init_process_group("halay")
    assert_matches(train("ddp"), expected)
    dist.destroy_process_group()


if HAS_SCALER:

    @pytest.mark.parametrize(
        ("op", "fused"), [(hvd.Sum, False), (hvd.Sum, True), (hvd.Adasum, False)]
    )
    def test_a_scaler_needs_no_synchronize(op, fused):
        weight, scaler = nn.Parameter(torch.zeros(1)), make_scaler()
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1, fused=fused), op=op)
        for factor in (1, torch.inf if RANK == 1 else 1, 1):
            optimizer.zero_grad()
            scaler.scale(weight * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        assert (weight.item(), scaler.get_scale()) == (-2 * (SIZE if op == hvd.Sum else 1), 512)

    @pytest.mark.parametrize("passes", [1, 2])
    def test_a_scaler_skips_alike_before_an_early_step_and_when_it_unscales_first(passes):
        weight, scaler = nn.Parameter(torch.zeros(1)), make_scaler()
        optimizer = torch.optim.SGD([weight], lr=1)
        optimizer = hvd.DistributedOptimizer(optimizer, backward_passes_per_step=passes)
        for factor in (1, torch.inf if RANK == 1 else 1, 1):
            optimizer.zero_grad()
            scaler.scale(weight * factor).backward()
            if passes == 1:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        assert (weight.item(), scaler.get_scale()) == (-2, 512)

    @pytest.mark.parametrize("options", [{"backward_passes_per_step": 2}, {"op": hvd.Adasum}])
    def test_an_overflow_that_arrives_after_unscaling_is_refused(options):
        weight, scaler = nn.Parameter(torch.zeros(1)), make_scaler()
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1), **options)
        scaler.scale(weight * (torch.inf if RANK == 1 else 1)).backward()
        scaler.unscale_(optimizer)
        refusal = pytest.raises(AssertionError, match="another rank's gradients overflowed")
        with contextlib.nullcontext() if RANK == 1 else refusal:
            scaler.step(optimizer)
        assert weight.item() == 0
