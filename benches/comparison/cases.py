"""What is compared, and the targets. Making a case builds and installs what it runs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from . import machine, peers, readings
from .programs import fashion_mnist, rust_programs
from .ratios import Target
from .running import Contender, run

SIZES = {"8": 8, "1K": 1 << 10, "64K": 64 << 10, "1M": 1 << 20, "16M": 16 << 20, "64M": 64 << 20}
SIZE_LABELS = ("8 B", "1 KiB", "64 KiB", "1 MiB", "16 MiB", "64 MiB")
RESNET50_BYTES = 4 * 25_557_032

# Short runs keep a round's contenders close together in time, which matters more on a virtual
# machine than repeats within a run do.
REPEAT_MS = 20
TIMEOUT_S = 180


@dataclass(frozen=True)
class Case:
    title: str
    rows: Sequence[str]
    target: Target
    halay: Contender
    peers: Sequence[Contender]
    measure: Callable[[Contender], readings.Reading]


def shm() -> Case:
    return _sweep(
        "Shared memory, 2 ranks",
        Target(each_row=1.0, geometric_mean=1.3),
        peers.every_mpi(2, list(SIZES), "shm"),
        ranks=2,
        transport="shm",
        repeats=3,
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


CASES = {make.__name__: make for make in (shm, tcp, step, oversubscribed, mnist)}


def _sweep(
    title: str, target: Target, mpis: Iterable[Contender], ranks: int, transport: str, repeats: int
) -> Case:
    arguments = ["allreduce", "--sizes", ",".join(SIZES), "--in-place-only"]
    arguments += ["--repeat-ms", str(REPEAT_MS)]
    if transport == "tcp":
        arguments += ["--transport", "tcp"]
    halay = _halay_bench(arguments, ranks, repeats)
    measure = partial(_measure_benchmark, ranks=ranks, sizes=[*SIZES.values()], transport=transport)
    return Case(title, SIZE_LABELS, target, halay, _repeating(mpis, repeats), measure)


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
