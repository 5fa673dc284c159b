"""What is compared, and the targets. Making a case builds and installs what it runs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from . import machine, peers, pytorch, readings, tensorflow, tunings
from .programs import fashion_mnist, rust_programs
from .ratios import Target
from .running import Contender, run

SIZES = {"8": 8, "1K": 1 << 10, "64K": 64 << 10, "1M": 1 << 20, "16M": 16 << 20, "64M": 64 << 20}
SIZE_LABELS = ("8 B", "1 KiB", "64 KiB", "1 MiB", "16 MiB", "64 MiB")
RESNET50_BYTES = 4 * 25_557_032

# Short runs keep a round's contenders close together in time, which matters more on a virtual
# machine than repeats within a run do.
REPEAT_MS = 20
SHORT_REPEATS = ("--repeat-ms", str(REPEAT_MS))
TIMEOUT_S = 180


@dataclass(frozen=True)
class Case:
    title: str
    rows: Sequence[str]
    target: Target
    halay: Contender
    peers: Sequence[Contender]
    measure: Callable[[Contender], readings.Reading]


def shm(fresh: bool = False) -> Case:
    case = _sweep(
        f"Shared memory, 2 ranks{', rewritten before each call' * fresh}",
        Target(each_row=1.2, geometric_mean=1.6),
        peers.every_mpi(2, list(SIZES), "shm"),
        ranks=2,
        transport="shm",
        repeats=3,
        flags=["--fresh"] * fresh,
    )
    settings = {"FRESH": str(int(fresh))}
    return replace(
        case, peers=[replace(p, settings={**p.settings, **settings}) for p in case.peers]
    )


def shared_buffer() -> Case:
    sizes = ["64K", "1M", "16M"]
    return _sweep(
        "Shared buffers, 2 ranks",
        Target(each_row=3.0),
        peers.every_mpi(2, sizes, "shm"),
        ranks=2,
        transport="shm",
        repeats=3,
        flags=["--shared-buffer"],
        sizes=sizes,
    )


def tcp() -> Case:
    return _sweep(
        "TCP on loopback, 2 ranks",
        Target(geometric_mean=1.1),
        peers.every_mpi(2, list(SIZES), "tcp"),
        ranks=2,
        transport="tcp",
        repeats=3,
    )


def oversubscribed() -> Case:
    case = _sweep(
        "8 ranks on 2 cores",
        Target(each_row=1.0),
        peers.open_mpi(8, list(SIZES), peers.YIELDING, shared_memory=True),
        ranks=8,
        transport="shm",
        repeats=1,
    )
    taskset = ["taskset", "--cpu-list", machine.two_cores()]
    halay, *others = (
        replace(contender, command=[*taskset, *contender.command])
        for contender in (case.halay, *case.peers)
    )
    return replace(case, halay=halay, peers=others)


def step() -> Case:
    ranks, repeats = 2, 1
    return Case(
        "ResNet-50's 161 named gradients, 2 ranks",
        ["one step"],
        Target(each_row=4.0),
        _halay_bench(["step", "--model", "resnet50"], ranks, repeats),
        _repeating(peers.horovod(ranks), repeats),
        partial(_measure_benchmark, ranks=ranks, sizes=[RESNET50_BYTES], transport="shm"),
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
        _halay_bench(["step", "--count", "1", "--size", str(size), *SHORT_REPEATS], ranks, repeats),
        _repeating(tunings.horovod_latency(ranks, size, tuned=tuned), repeats),
        partial(_measure_benchmark, ranks=ranks, sizes=[size], transport="shm"),
    )


def many_named() -> Case:
    """Halay against itself. Both times are per tensor, so 12 times the cost is a ratio of 10/12."""
    ranks, size = 2, 1 << 10
    steps = {
        count: replace(
            _halay_bench(["step", "--count", str(count), "--size", str(size)], ranks, repeats=5),
            name=f"Halay with {count:,}",
        )
        for count in (10_000, 1_000)
    }

    def per_tensor(contender: Contender) -> readings.Reading:
        count = next(count for count, known in steps.items() if known == contender)
        reading = _measure_benchmark(contender, ranks, [count * size], "shm")
        return readings.Reading([reading.times_us[0] / count])

    title = "10,000 named tensors of 1 KiB a step against 1,000, 2 ranks"
    many, few = steps.values()
    return Case(title, ["one tensor"], Target(each_row=10 / 12), many, [few], per_tensor)


def collective(name: str) -> Case:
    return _sweep(
        f"{name.capitalize()} over shared memory, 2 ranks",
        Target(geometric_mean=1.0),
        tunings.fastest_mpis(name, 2, list(SIZES)),
        ranks=2,
        transport="shm",
        repeats=3,
        name=name,
    )


def torch_step(tuned: bool) -> Case:
    ranks = 2
    horovods = [peer for peer in peers.horovod(ranks) if ("tuned" in peer.name) == tuned]
    halay, *others = _repeating([pytorch.halay_as_horovod(ranks), *horovods], repeats=3)
    return Case(
        f"ResNet-50's gradients from PyTorch, 2 ranks, against Horovod {_as(tuned)}",
        ["one step"],
        Target(each_row=4.0),
        halay,
        others,
        partial(_measure_benchmark, ranks=ranks, sizes=[RESNET50_BYTES], transport="shm"),
    )


def torch_small(tuned: bool) -> Case:
    ranks, size = 2, 8
    ours = pytorch.halay_as_horovod(ranks, ["1", str(size)])
    halay, *others = _repeating([ours, *tunings.horovod_latency(ranks, size, tuned=tuned)], 3)
    return Case(
        f"One named tensor from PyTorch, 2 ranks, against Horovod {_as(tuned)}",
        [f"{size} B"],
        Target(each_row=20.0),
        halay,
        others,
        partial(_measure_benchmark, ranks=ranks, sizes=[size], transport="shm"),
    )


def ddp() -> Case:
    ranks = 2
    return Case(
        "The communication of a DistributedDataParallel step with ResNet-50's gradients, 2 ranks",
        ["one step"],
        Target(each_row=2.0),
        pytorch.ddp_on_halay(ranks),
        list(pytorch.ddp_on_gloo(ranks)),
        partial(_measure_benchmark, ranks=ranks, sizes=[RESNET50_BYTES], transport="shm"),
    )


def tensorflow_step() -> Case:
    return Case(
        "ResNet-50's gradients from TensorFlow, 2 ranks",
        ["one step"],
        Target(each_row=6.0),
        tensorflow.halay_allreduce(),
        list(tensorflow.mirrored()),
        partial(_measure_benchmark, ranks=2, sizes=[RESNET50_BYTES], transport="shm"),
    )


def parameter_server() -> Case:
    """Halay counts its server among the ranks, and the peer does not."""
    step = ["step", "--model", "resnet50", "--update", "parameter-server"]
    halay = _halay_bench([*step, "--servers", "1", "--mode", "asynchronous"], 3, tensorflow.REPEATS)
    return Case(
        "A push and a pull of ResNet-50, 2 asynchronous workers and 1 parameter server",
        ["one step"],
        Target(each_row=4.0),
        halay,
        list(tensorflow.parameter_server()),
        lambda each: _measure_benchmark(each, 3 if each == halay else 2, [RESNET50_BYTES], "shm"),
    )


TORCH_CASES: dict[str, Callable[[], Case]] = {
    "torch-step-default": partial(torch_step, tuned=False),
    "torch-step-tuned": partial(torch_step, tuned=True),
    "torch-small-default": partial(torch_small, tuned=False),
    "torch-small-tuned": partial(torch_small, tuned=True),
    "ddp": ddp,
}
CASES: dict[str, Callable[[], Case]] = {
    **{make.__name__: make for make in (shm, tcp, step, oversubscribed, mnist)},
    "shm-fresh": partial(shm, fresh=True),
    "shared-buffer": shared_buffer,
    "small-default": partial(small_named, tuned=False),
    "small-tuned": partial(small_named, tuned=True),
    "many": many_named,
    **{name: partial(collective, name) for name in tunings.COLLECTIVES},
    **TORCH_CASES,
    "tensorflow-step": tensorflow_step,
    "parameter-server": parameter_server,
}
GROUPS = {
    "named": ["small-default", "small-tuned", "many"],
    "collectives": [*tunings.COLLECTIVES],
    "torch": [*TORCH_CASES],
    "tensorflow": ["tensorflow-step", "parameter-server"],
}


def _as(tuned: bool) -> str:
    return "tuned" if tuned else "as it comes"


def _sweep(
    title: str,
    target: Target,
    mpis: Iterable[Contender],
    ranks: int,
    transport: str,
    repeats: int,
    name: str = "allreduce",
    flags: Sequence[str] = (),
    sizes: Sequence[str] = tuple(SIZES),
) -> Case:
    arguments = [name, "--sizes", ",".join(sizes), "--in-place-only", *SHORT_REPEATS, *flags]
    if transport == "tcp":
        arguments += ["--transport", "tcp"]
    halay = _halay_bench(arguments, ranks, repeats)
    counts = [SIZES[size] for size in sizes]
    measure = partial(_measure_benchmark, ranks=ranks, sizes=counts, transport=transport)
    labels = [label for size, label in zip(SIZES, SIZE_LABELS, strict=True) if size in sizes]
    return Case(title, labels, target, halay, _repeating(mpis, repeats), measure)


def _halay_bench(arguments: Sequence[str], ranks: int, repeats: int) -> Contender:
    flags = ["-np", str(ranks), "--repeats", str(repeats), "--json"]
    return Contender("Halay", [rust_programs()["halay"], "bench", *arguments, *flags])


def _repeating(contenders: Iterable[Contender], repeats: int) -> list[Contender]:
    timing = {"REPEATS": str(repeats), "REPEAT_MS": str(REPEAT_MS)}
    return [replace(peer, settings={**peer.settings, **timing}) for peer in contenders]


def _measure_benchmark(
    contender: Contender, ranks: int, sizes: Sequence[int], transport: str
) -> readings.Reading:
    before = machine.loopback_bytes()
    reading = readings.from_json_lines(run(contender, TIMEOUT_S), ranks, sizes, transport)
    if transport == "tcp":
        readings.check_tcp(reading, ranks, sizes, machine.loopback_bytes() - before)
    return reading
