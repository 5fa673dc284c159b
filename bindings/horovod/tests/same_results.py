"""A script for Horovod, run on both it and Halay. Each rank saves its results in a folder."""

import sys
from pathlib import Path

import horovod.torch as hvd
import torch
from torch import nn

hvd.init(process_sets=[last := hvd.ProcessSet([1])])
RANK, SIZE = hvd.rank(), hvd.size()
torch.manual_seed(RANK)
results = {"place": [RANK, SIZE, hvd.local_rank(), hvd.local_size(), hvd.cross_rank()]}


def collectives():
    for dtype in (torch.int32, torch.int64, torch.float16, torch.float32, torch.float64):
        tensor = (10 * torch.randn(5, 3)).round().to(dtype)
        for op in (hvd.Average, hvd.Sum, hvd.Min, hvd.Max, hvd.Product):
            if dtype is not torch.float16 or op in (hvd.Average, hvd.Sum):
                yield f"allreduce {op} {dtype}", hvd.allreduce(tensor, op=op)
        yield f"scaled {dtype}", hvd.allreduce(tensor, None, None, op=hvd.Sum, prescale_factor=0.3)
        yield f"allgather {dtype}", hvd.allgather(tensor[: RANK + 1])
        yield f"broadcast {dtype}", hvd.broadcast(tensor, 1)
        yield f"alltoall {dtype}", hvd.alltoall(tensor, [RANK, 3])
        yield f"reducescatter {dtype}", hvd.reducescatter(tensor)
    yield "adasum", hvd.allreduce(torch.randn(100), op=hvd.Adasum)
    sparse = torch.randn(4, 4).relu().to_sparse()
    yield "sparse", hvd.sparse_allreduce_async(sparse, "sparse", hvd.Average)().to_dense()
    yield "objects", hvd.allgather_object({"rank": RANK})


def gradients():
    for name, call in {
        "allreduce": lambda t: hvd.allreduce(t, op=hvd.Sum, postscale_factor=3),
        "grouped_allreduce": lambda t: sum(hvd.grouped_allreduce([t, t * t], name="grouped")),
        "allgather": lambda t: hvd.allgather(t[: 2 + RANK]),
        "broadcast": lambda t: hvd.broadcast(t, 1),
        "alltoall": lambda t: hvd.alltoall(t, [1 + RANK, 3 - RANK])[0],
        "reducescatter": lambda t: hvd.reducescatter(t, op=hvd.Sum, prescale_factor=2),
    }.items():
        tensor = torch.randn(4, 2, requires_grad=True)
        call(tensor).sin().sum().backward()
        yield f"gradient of {name}", tensor.grad


def trainings():
    for name, options in {
        "average": {},
        "sum": {"op": hvd.Sum},
        "adasum": {"op": hvd.Adasum},
        "predivided": {"gradient_predivide_factor": 2.0},
        "accumulated": {"backward_passes_per_step": 2},
        "grouped": {"groups": 2},
    }.items():
        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
        if name == "average":
            model.unused = nn.Parameter(torch.ones(2))
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.01)
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), **options)
        hvd.broadcast_parameters(model.state_dict(), 0)
        for _ in range(5):
            optimizer.zero_grad()
            for _ in range(options.get("backward_passes_per_step", 1)):
                model(torch.randn(6, 4)).square().mean().backward()
            optimizer.step()
        yield f"training {name}", model.state_dict()


def elastic_sampler():
    sampler = hvd.elastic.ElasticSampler(range(23), seed=7)
    sampler.set_epoch(3)
    sampler.record_batch(0, 2)
    hvd.elastic.TorchState(sampler=sampler).sync()
    yield "sampler", list(sampler)


def join():
    """It comes last: after it, Horovod's unnamed calls no longer match."""
    if RANK == 1:
        yield "set", [last.rank(), last.size(), hvd.broadcast(torch.ones(1), 1, "alone", last)]
        yield "during join", hvd.allreduce(torch.tensor([4.0]), name="during join")
    yield "last to join", hvd.join()


for part in (collectives, gradients, trainings, elastic_sampler, join):
    results.update(part())
torch.save((hvd.allreduce.__module__, results), Path(sys.argv[1]) / f"{RANK}.pt")
