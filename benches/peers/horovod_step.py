"""Times Horovod summing float32 gradients in place, and prints one JSON line.

    horovodrun -np 2 python horovod_step.py              # ResNet-50's 161
    horovodrun -np 2 python horovod_step.py COUNT BYTES  # equal ones

A step submits every gradient, in the order of a backward pass, and then waits for them all.
The timing method, REPEATS and REPEAT_MS are those of mpi_collectives.c. Where halay-horovod is
installed, this same program times Halay.
"""

import json
import os
import statistics
import sys
import time

import horovod
import horovod.torch as hvd
import resnet50
import torch

TINY = 2.0**-100  # far above the denormals; leaves 2^200 of headroom


def slowest(seconds: float) -> float:
    """The largest value over all ranks, and so also a barrier."""
    mine = torch.tensor([seconds], dtype=torch.float64)
    return float(hvd.allgather(mine, name="slowest").max())


def burst(gradients: dict[str, torch.Tensor], pattern: torch.Tensor, steps: int) -> float:
    """Fills the gradients, times `steps` steps, and checks every element. Returns seconds."""
    for gradient in gradients.values():
        torch.add(pattern[: len(gradient)], hvd.rank() + 1, out=gradient).mul_(TINY)
    slowest(0.0)
    start = time.perf_counter()
    for _ in range(steps):
        handles = [
            hvd.allreduce_async_(gradient, name=name, op=hvd.Sum)
            for name, gradient in gradients.items()
        ]
        for handle in handles:
            hvd.synchronize(handle)
    seconds = time.perf_counter() - start
    slowest(0.0)  # checking must not take a core from a rank on the clock
    expected = (pattern + (hvd.size() + 1) / 2) * (TINY * float(hvd.size()) ** steps)
    for name, gradient in gradients.items():
        least, most = torch.aminmax(gradient.div_(expected[: len(gradient)]))
        if not 0.9999 < least <= most < 1.0001:
            raise SystemExit(f"horovod_step: rank {hvd.rank()}: wrong result in {name}")
    return seconds


def measure(gradients: dict[str, torch.Tensor], repeats: int, repeat_ms: int) -> float:
    """The median time of one step, in seconds."""
    pattern = (torch.arange(max(map(len, gradients.values()))) % 61).float()
    burst(gradients, pattern, 2)  # connections, page faults and the response cache
    estimate = slowest(burst(gradients, pattern, 3)) / 3
    wanted = max(3, int(repeat_ms / 1e3 / estimate))
    steps = min(wanted, 200 // max(1, (hvd.size() - 1).bit_length()))
    return statistics.median_high(
        slowest(statistics.mean(burst(gradients, pattern, steps) for _ in range(wanted // steps)))
        / steps
        for _ in range(repeats)
    )


def tensors(arguments: list[str]) -> list[tuple[str, int]]:
    """Each gradient's name and element count, in the order of the forward pass."""
    if not arguments:
        return [*resnet50.parameters()]
    if len(arguments) != 2 or not all(map(str.isdecimal, arguments)):
        raise SystemExit("usage: horovod_step.py [COUNT BYTES]")
    count, size = map(int, arguments)
    if count < 1 or size < 4:
        raise SystemExit("horovod_step: give at least 1 tensor of at least 4 bytes")
    return [(f"layers.{index}.weight", size // 4) for index in range(count)]


def main() -> None:
    layers = tensors(sys.argv[1:])
    hvd.init()
    torch.set_num_threads(1)
    gradients = {name: torch.empty(count) for name, count in reversed(layers)}
    repeats, repeat_ms = int(os.getenv("REPEATS", "7")), int(os.getenv("REPEAT_MS", "60"))
    seconds = measure(gradients, repeats, repeat_ms)
    if hvd.rank() == 0:
        is_halay = hvd.allreduce.__module__.startswith("halay")
        library = "Halay" if is_halay else f"Horovod {horovod.__version__}"
        row = {
            "library": f"{library} with PyTorch {torch.__version__}",
            "ranks": hvd.size(),
            "bytes": 4 * sum(map(len, gradients.values())),
            "time_us": round(seconds * 1e6, 3),
        }
        print(json.dumps(row), flush=True)
    hvd.shutdown()


if __name__ == "__main__":
    main()
