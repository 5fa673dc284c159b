"""Whole training steps: their weights, their overlap, and what they ask of the driver."""

import gc
import weakref

import emulation
import pytest
import torch
from emulation import ALLOCATIONS, HOST_COPIES, HOST_WAITS, RUNNING_NCCL_KERNELS
from replicas import RANK, SIZE, alone, assert_same_weights, distributed, network, noise
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import halay.torch as hvd


def horovod(model, **options):
    return model, distributed(model, **options)


def ddp(model, hook=None):
    model = DistributedDataParallel(model, bucket_cap_mb=1e-5)
    if hook:
        model.register_comm_hook(None, hook)
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


def fsdp(model, divide_by=None):
    for module in model[0], model[2], model:
        fully_shard(module)
        if divide_by:
            module.set_gradient_divide_factor(divide_by)
    return model, torch.optim.SGD(model.parameters(), lr=0.1 * (divide_by or SIZE) / SIZE)


WAYS = {
    "horovod": horovod,
    "horovod-fp16": lambda model: horovod(model, compression=hvd.Compression.fp16),
    "ddp": ddp,
    "ddp-hook": lambda model: ddp(model, default_hooks.allreduce_hook),
    "ddp-fp16": lambda model: ddp(model, default_hooks.fp16_compress_hook),
    "fsdp": fsdp,
    "fsdp-divided": lambda model: fsdp(model, 8),
}


def batches(steps):
    return [noise(100 * step + RANK, 3, 4).cuda() for step in range(steps)]


def step(model, optimizer, batch):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()


def assert_trained(model, steps, way):
    copy = network()
    for own, theirs in zip(copy.parameters(), model.parameters(), strict=False):
        own.data = (theirs.full_tensor() if "fsdp" in way else theirs).detach().cpu()
    tolerances = {"atol": 1e-3, "rtol": 0} if "fp16" in way else {}
    assert_same_weights(copy, alone(steps=steps), **tolerances)


@pytest.mark.parametrize("way", WAYS)
def test_training_on_a_side_stream(way):
    with torch.cuda.stream(torch.cuda.Stream()):
        model, optimizer = WAYS[way](network().cuda())
        for batch in batches(3):
            step(model, optimizer, batch)
        assert_trained(model, 3, way)


@pytest.mark.parametrize("way", ["horovod", "horovod-fp16"])
def test_a_step_outside_the_stream_of_the_backward_pass(way):
    side, main = torch.cuda.Stream(), torch.cuda.current_stream()
    with torch.cuda.stream(side):
        model, optimizer = WAYS[way](network().cuda())
        data = batches(3)
    for batch in data:
        side.wait_stream(main)
        with torch.cuda.stream(side):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
        main.wait_stream(side)
        optimizer.step()
    assert_trained(model, 3, way)


@pytest.mark.parametrize("way", WAYS)
def test_a_steady_step_neither_allocates_nor_waits_nor_copies(way):
    model, optimizer = WAYS[way](network().cuda())
    data = batches(15)
    # DDP times its first ten steps, and waits for those events.
    for batch in data[:12]:
        step(model, optimizer, batch)
    before = [emulation.count(which) for which in (ALLOCATIONS, HOST_WAITS, HOST_COPIES)]
    for batch in data[12:]:
        step(model, optimizer, batch)
    assert [emulation.count(which) for which in (ALLOCATIONS, HOST_WAITS, HOST_COPIES)] == before
    assert_trained(model, 15, way)


# An emulated kernel holds the host until its turn, so here no callback may have one.
@pytest.mark.parametrize("way", ["horovod", "horovod-fp16", "ddp", "ddp-hook"])
def test_gradients_are_computed_while_earlier_ones_travel(way):
    layers = nn.Sequential(*(nn.Linear(4, 4) for _ in range(6))).double().cuda()
    model, optimizer = WAYS[way](layers)
    data, running = batches(3), []
    for batch in data[:2]:
        step(model, optimizer, batch)
    torch.cuda.synchronize()

    def after_the_last_gradient(_):
        running.append(emulation.count(RUNNING_NCCL_KERNELS))
        emulation.hold_nccl(False)

    # A kernel that was queued behind the allreduce would never run.
    layers[3].weight.register_hook(lambda _: emulation.await_nccl())
    layers[0].weight.register_hook(after_the_last_gradient)
    emulation.hold_nccl(True)
    step(model, optimizer, data[2])
    assert running == [1]


def test_zero_grad_frees_the_gradients_while_the_gpu_is_behind():
    model, optimizer = horovod(network().cuda())
    step(model, optimizer, *batches(1))
    optimizer.zero_grad()
    (batch,) = batches(1)
    gc.collect()
    before = torch.cuda.memory_allocated()
    emulation.hold_nccl(True)
    model(batch).square().mean().backward()
    optimizer.synchronize()
    gradients = [weakref.ref(weight.grad) for weight in model.parameters()]
    model.zero_grad()
    assert not any(gradient() is not None for gradient in gradients)
    assert torch.cuda.memory_allocated() == before
