"""Every case and its target. Making a case builds and installs what it runs."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from . import allreduce, peers, pytorch, readings, tensorflow, tunings
from .case import (
    RESNET50_BYTES,
    SHORT_REPEATS,
    SIZES,
    TIMEOUT_S,
    Case,
    halay_bench,
    measure_benchmark,
    repeating,
    sweep,
)
from .programs import fashion_mnist, rust_programs
from .ratios import Target
from .running import Contender, run

RESNET50 = ("step", "--model", "resnet50")


def step(tuned: bool) -> Case:
    ranks, repeats = 2, 1
    return Case(
        f"ResNet-50's 161 named gradients, 2 ranks, against Horovod {_as(tuned)}",
        ["one step"],
        Target(each_row=None if tuned else 6.0),
        halay_bench(RESNET50, ranks, repeats),
        repeating(_horovods(ranks, tuned), repeats),
        partial(measure_benchmark, ranks=ranks, sizes=[RESNET50_BYTES], transport="shm"),
    )


def step_overhead() -> Case:
    ranks = 2
    return Case(
        "ResNet-50's step against one allreduce of its bytes, 2 ranks",
        ["one step"],
        Target(each_row=1 / 1.3),
        halay_bench(RESNET50, ranks, repeats=1),
        [replace(allreduce.single(RESNET50_BYTES, ranks), name="Halay, one allreduce")],
        partial(measure_benchmark, ranks=ranks, sizes=[RESNET50_BYTES], transport="shm"),
    )


def step_against_copy() -> Case:
    """Each rank must read and write every byte of its gradients, as a copy does."""
    ranks, repeats = 2, 1
    copy = peers.mpi("openmpi4", "", ["-np", str(ranks)], {}, ["copy", str(RESNET50_BYTES)])
    return Case(
        "ResNet-50's step against a copy of its bytes on each of 2 ranks",
        ["one step"],
        Target(each_row=1 / 1.5),
        halay_bench(RESNET50, ranks, repeats),
        repeating([replace(copy, name="memcpy")], repeats),
        partial(measure_benchmark, ranks=ranks, sizes=[RESNET50_BYTES], transport="shm"),
    )


def mnist() -> Case:
    launch = [rust_programs()["halay"], "run", "-np", "2"]
    command = [*launch, rust_programs()["mnist"], "--epochs", "3", "--data", str(fashion_mnist())]
    return Case(
        "Training on Fashion-MNIST, 2 ranks",
        ["one image"],
        Target(each_row=0.9),
        Contender("Halay", command),
        [Contender("communication off", [*command, "--no-communication"])],
        lambda contender: readings.from_training_log(run(contender, TIMEOUT_S)),
    )


def small_named(tuned: bool) -> Case:
    ranks, repeats, size = 2, 3, 8
    return Case(
        f"One named tensor, 2 ranks, against Horovod {_as(tuned)}",
        [f"{size} B"],
        Target(each_row=30.0),
        _one_named(size, ranks, repeats),
        repeating(tunings.horovod_latency(ranks, size, tuned=tuned), repeats),
        partial(measure_benchmark, ranks=ranks, sizes=[size], transport="shm"),
    )


def small_overhead() -> Case:
    ranks, repeats, size = 2, 3, 8
    ordered = ["allreduce", "--sizes", str(size), "--in-place-only", *SHORT_REPEATS]
    return Case(
        "One named tensor against an ordered call, 2 ranks",
        [f"{size} B"],
        Target(each_row=1 / 3),
        _one_named(size, ranks, repeats),
        [replace(halay_bench(ordered, ranks, repeats), name="Halay, ordered")],
        partial(measure_benchmark, ranks=ranks, sizes=[size], transport="shm"),
        is_brief=True,
    )


def many_named() -> Case:
    """Halay against itself. Both times are per tensor, so 12 times the cost is a ratio of 10/12."""
    ranks, size = 2, 1 << 10
    steps = {
        count: replace(
            halay_bench(["step", "--count", str(count), "--size", str(size)], ranks, repeats=5),
            name=f"Halay with {count:,}",
        )
        for count in (10_000, 1_000)
    }

    def per_tensor(contender: Contender) -> readings.Reading:
        count = next(count for count, known in steps.items() if known == contender)
        reading = measure_benchmark(contender, ranks, [count * size], "shm")
        return readings.Reading([reading.times_us[0] / count])

    title = "10,000 named tensors of 1 KiB a step against 1,000, 2 ranks"
    many, few = steps.values()
    return Case(title, ["one tensor"], Target(each_row=10 / 12), many, [few], per_tensor)


def collective(name: str) -> Case:
    return sweep(
        f"{name.capitalize()} over shared memory, 2 ranks",
        Target(each_row=1.0, geometric_mean=1.3),
        tunings.fastest_mpis(name, 2, list(SIZES)),
        ranks=2,
        transport="shm",
        repeats=3,
        name=name,
    )


def torch_step(tuned: bool) -> Case:
    ranks = 2
    halay, *others = repeating(
        [pytorch.halay_as_horovod(ranks), *_horovods(ranks, tuned)], repeats=3
    )
    return Case(
        f"ResNet-50's gradients from PyTorch, 2 ranks, against Horovod {_as(tuned)}",
        ["one step"],
        Target(each_row=None if tuned else 4.0),
        halay,
        others,
        partial(measure_benchmark, ranks=ranks, sizes=[RESNET50_BYTES], transport="shm"),
    )


def torch_small(tuned: bool) -> Case:
    ranks, size = 2, 8
    ours = pytorch.halay_as_horovod(ranks, ["1", str(size)])
    halay, *others = repeating([ours, *tunings.horovod_latency(ranks, size, tuned=tuned)], 3)
    return Case(
        f"One named tensor from PyTorch, 2 ranks, against Horovod {_as(tuned)}",
        [f"{size} B"],
        Target(each_row=20.0),
        halay,
        others,
        partial(measure_benchmark, ranks=ranks, sizes=[size], transport="shm"),
    )


def ddp() -> Case:
    ranks = 2
    return Case(
        "The communication of a DistributedDataParallel step with ResNet-50's gradients, 2 ranks",
        ["one step"],
        Target(each_row=2.0),
        pytorch.ddp_on_halay(ranks),
        list(pytorch.ddp_on_gloo(ranks)),
        partial(measure_benchmark, ranks=ranks, sizes=[RESNET50_BYTES], transport="shm"),
    )


def tensorflow_step() -> Case:
    return Case(
        "ResNet-50's gradients from TensorFlow, 2 ranks",
        ["one step"],
        Target(each_row=6.0),
        tensorflow.halay_allreduce(),
        list(tensorflow.mirrored()),
        partial(measure_benchmark, ranks=2, sizes=[RESNET50_BYTES], transport="shm"),
    )


def tensorflow_overhead() -> Case:
    return Case(
        "What TensorFlow's tape adds to ResNet-50's step, against that from Rust, 2 ranks",
        ["one step"],
        Target(each_row=1 / 1.15),
        tensorflow.halay_tape(),
        [replace(halay_bench(RESNET50, 2, repeats=9), name="Halay, from Rust")],
        partial(measure_benchmark, ranks=2, sizes=[RESNET50_BYTES], transport="shm"),
    )


def parameter_server() -> Case:
    """Halay counts its server among the ranks, and the peer does not."""
    step = [*RESNET50, "--update", "parameter-server"]
    halay = halay_bench([*step, "--servers", "1", "--mode", "asynchronous"], 3, tensorflow.REPEATS)
    return Case(
        "A push and a pull of ResNet-50, 2 asynchronous workers and 1 parameter server",
        ["one step"],
        Target(each_row=4.0),
        halay,
        list(tensorflow.parameter_server()),
        lambda each: measure_benchmark(each, 3 if each == halay else 2, [RESNET50_BYTES], "shm"),
    )


TORCH_CASES: dict[str, Callable[[], Case]] = {
    "torch-step-default": partial(torch_step, tuned=False),
    "torch-step-tuned": partial(torch_step, tuned=True),
    "torch-small-default": partial(torch_small, tuned=False),
    "torch-small-tuned": partial(torch_small, tuned=True),
    "ddp": ddp,
}
CASES: dict[str, Callable[[], Case]] = {
    **allreduce.PEER_CASES,
    **allreduce.OWN_CASES,
    "step-default": partial(step, tuned=False),
    "step-tuned": partial(step, tuned=True),
    "step-overhead": step_overhead,
    "step-copy": step_against_copy,
    "mnist": mnist,
    "small-default": partial(small_named, tuned=False),
    "small-tuned": partial(small_named, tuned=True),
    "small-overhead": small_overhead,
    "many": many_named,
    **{name: partial(collective, name) for name in tunings.COLLECTIVES},
    **TORCH_CASES,
    "tensorflow-step": tensorflow_step,
    "tensorflow-overhead": tensorflow_overhead,
    "parameter-server": parameter_server,
}
GROUPS = {
    "allreduce": [*allreduce.PEER_CASES],
    "choices": [*allreduce.OWN_CASES],
    "step": ["step-default", "step-tuned", "step-overhead", "step-copy"],
    "named": ["small-default", "small-tuned", "small-overhead", "many"],
    "collectives": [*tunings.COLLECTIVES],
    "torch": [*TORCH_CASES],
    "tensorflow": ["tensorflow-step", "tensorflow-overhead", "parameter-server"],
}


def _one_named(size: int, ranks: int, repeats: int) -> Contender:
    step = ["step", "--count", "1", "--size", str(size), *SHORT_REPEATS]
    return halay_bench(step, ranks, repeats)


def _as(tuned: bool) -> str:
    return "tuned" if tuned else "as it comes"


def _horovods(ranks: int, tuned: bool) -> list[Contender]:
    return [peer for peer in peers.horovod(ranks) if ("tuned" in peer.name) == tuned]
