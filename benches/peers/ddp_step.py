"""Times the communication of a DistributedDataParallel step, and prints one JSON line.

    python ddp_step.py gloo|halay RANKS

The model has ResNet-50's parameters and next to no arithmetic. Its steps alternate with those of
a twin whose hook communicates nothing, and the time is the difference of their medians.
"""

import importlib
import json
import statistics
import sys
import tempfile
import time

import resnet50
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

WARM_STEPS, STEPS = 3, 11
COUNTS = [count for _, count in resnet50.parameters()]


class Constant(torch.autograd.Function):
    """Gives a weight the gradient rank + 1."""

    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, weight: torch.Tensor) -> torch.Tensor:
        ctx.shape = weight.shape
        return weight.new_zeros(())

    @staticmethod
    def backward(ctx: torch.autograd.function.FunctionCtx, upstream: torch.Tensor) -> torch.Tensor:
        return (upstream * (dist.get_rank() + 1)).expand(ctx.shape)


class Weights(torch.nn.ParameterList):
    def __call__(self) -> torch.Tensor:
        return sum(map(Constant.apply, self))


def only_divide(state: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """All that DistributedDataParallel does with a bucket, but for its allreduce."""
    done: torch.futures.Future[torch.Tensor] = torch.futures.Future()
    done.set_result(bucket.buffer().div_(dist.get_world_size()))
    return done


def make_model() -> DistributedDataParallel:
    return DistributedDataParallel(Weights(map(torch.zeros, COUNTS)), gradient_as_bucket_view=True)


def time_step(model: DistributedDataParallel) -> float:
    """Seconds until the slowest rank has its gradients, which accumulate from step to step."""
    loss = model.forward()
    dist.barrier()
    start = time.perf_counter()
    loss.backward()
    seconds = torch.tensor([time.perf_counter() - start], dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds)


def run(rank: int, back_end: str, ranks: int, directory: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group(back_end, f"file://{directory}/store", rank=rank, world_size=ranks)
    model, twin = make_model(), make_model()
    twin.register_comm_hook(None, only_divide)
    pairs = [(time_step(model), time_step(twin)) for _ in range(WARM_STEPS + STEPS)]
    whole, silent = map(statistics.median, zip(*pairs[WARM_STEPS:]))
    expected = torch.tensor(len(pairs) * (ranks + 1) / 2)
    if not all(torch.allclose(weight.grad, expected) for weight in model.parameters()):
        raise SystemExit(f"ddp_step: rank {rank}: wrong result")
    if rank == 0:
        row = {
            "library": f"{back_end.capitalize()} in PyTorch {torch.__version__}",
            "ranks": ranks,
            "bytes": 4 * sum(COUNTS),
            "time_us": round((whole - silent) * 1e6, 3),
            "whole_step_us": round(whole * 1e6, 3),
        }
        print(json.dumps(row), flush=True)
    dist.destroy_process_group()


def main() -> None:
    if len(sys.argv) != 3 or sys.argv[1] not in ("gloo", "halay") or not sys.argv[2].isdecimal():
        raise SystemExit("usage: ddp_step.py gloo|halay RANKS")
    back_end, ranks = sys.argv[1], int(sys.argv[2])
    if back_end == "halay":
        importlib.import_module("halay.torch")
    with tempfile.TemporaryDirectory() as directory:
        torch.multiprocessing.start_processes(
            run, (back_end, ranks, directory), ranks, start_method="fork"
        )


if __name__ == "__main__":
    main()
