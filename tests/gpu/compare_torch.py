"""Trains one model in several ways, on Halay and on PyTorch's NCCL back end, and compares them.

    halay run -np 2 python compare_torch.py halay FOLDER [WIDTH]
    halay run -np 2 python compare_torch.py nccl FOLDER [WIDTH]
    python compare_torch.py report FOLDER

The report fails if the losses differ, and says MISSED of a time or a peak that is 5% too great.
"""

import gc
import json
import math
import os
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import halay.torch as hvd

# DDP times its first ten steps, which makes the host wait.
LAYERS, WARM_STEPS, ROUNDS, STEPS = 8, 11, 3, 3
ALLOWED_EXCESS = 1.05
# Each way on Halay, with the way on NCCL that it is held against.
PEERS = {"ddp": "ddp", "ddp-fp16": "ddp-fp16", "fsdp": "fsdp", "optimizer": "ddp"}


def build(way, width):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(LAYERS)]
    model = nn.Sequential(*blocks).cuda()
    if way == "fsdp":
        for module in *blocks, model:
            fully_shard(module)
    elif way.startswith("ddp"):
        model = DistributedDataParallel(model)
        if way == "ddp-fp16":
            model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    if way == "optimizer":
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    return model, optimizer


def seconds_each(call):
    def round():
        dist.barrier()
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(STEPS):
            call()
        torch.cuda.synchronize()
        return (time.perf_counter() - began) / STEPS

    return statistics.median(round() for _ in range(ROUNDS))


def train(way, width):
    """All on a side stream, where a missing wait would show in the losses."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    with torch.cuda.stream(torch.cuda.Stream()):
        (model, optimizer), losses = build(way, width), []
        torch.manual_seed(dist.get_rank())
        batch = torch.randn(2 * width, width).cuda()

        def step():
            optimizer.zero_grad()
            loss = (model(batch) - batch[:1].tanh()).square().mean()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())

        for _ in range(WARM_STEPS):
            step()
        seconds = seconds_each(step)
        free, total = torch.cuda.mem_get_info()
        peak = torch.cuda.max_memory_allocated()
        losses = [loss.item() for loss in losses]
    return {"seconds": seconds, "losses": losses, "peak": peak, "used": total - free}


def measure(backend, folder, width="2048"):
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    if backend == "halay":
        hvd.init()
    dist.init_process_group(backend)
    ways = ["alone", *dict.fromkeys(PEERS if backend == "halay" else PEERS.values())]
    figures = {}
    for way in ways:
        print(f"{backend}: {way}", flush=True)
        figures[way] = train(way, int(width))
    gradients = torch.zeros(LAYERS * int(width) ** 2, device="cuda")
    figures["allreduce"] = seconds_each(lambda: dist.all_reduce(gradients))
    if dist.get_rank() == 0:
        Path(folder, f"{backend}.json").write_text(json.dumps(figures))
    dist.destroy_process_group()


def overlap(figures, way):
    """The share of one allreduce of all gradients that the step does not pay for."""
    return 1 - (figures[way]["seconds"] - figures["alone"]["seconds"]) / figures["allreduce"]


def report(folder):
    halay, nccl = (
        json.loads(Path(folder, f"{name}.json").read_text()) for name in ("halay", "nccl")
    )
    wrong = []
    for way, peer in PEERS.items():
        ours, theirs = halay[way], nccl[peer]
        tolerance = 1e-2 if "fp16" in way else 1e-4
        pairs = list(zip(ours["losses"], theirs["losses"], strict=False))
        if not all(math.isclose(*pair, rel_tol=tolerance) for pair in pairs):
            wrong.append(f"{way}: the losses differ: {pairs}")
        print(f"{way} on Halay, against {peer} on NCCL")
        print("  last loss: {:.6f} against {:.6f}".format(*pairs[-1]))
        for name, key, unit in (
            ("step, ms", "seconds", 1e-3),
            ("peak of tensors, MiB", "peak", 2**20),
        ):
            verdict = "met" if ours[key] <= ALLOWED_EXCESS * theirs[key] else "MISSED"
            print(f"  {name}: {ours[key] / unit:.2f} against {theirs[key] / unit:.2f}: {verdict}")
        print(f"  all memory in use, MiB: {ours['used'] >> 20} against {theirs['used'] >> 20}")
        if way in ("ddp", "optimizer"):
            print(f"  overlap: {overlap(halay, way):.0%} against {overlap(nccl, peer):.0%}")
    sys.exit("\n".join(wrong) or None)


if __name__ == "__main__":
    report(sys.argv[2]) if sys.argv[1] == "report" else measure(*sys.argv[1:])
