"""What a case is, and the parts that most are made of."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from . import machine, readings
from .programs import rust_programs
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
    is_brief: bool = False
    """Whether a run is so short that the cores mostly stay put during it."""


def sweep(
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
    halay = halay_bench(arguments, ranks, repeats)
    counts = [SIZES[size] for size in sizes]
    measure = partial(measure_benchmark, ranks=ranks, sizes=counts, transport=transport)
    labels = [label for size, label in zip(SIZES, SIZE_LABELS, strict=True) if size in sizes]
    return Case(title, labels, target, halay, repeating(mpis, repeats), measure, is_brief=True)


def halay_bench(arguments: Sequence[str], ranks: int, repeats: int) -> Contender:
    flags = ["-np", str(ranks), "--repeats", str(repeats), "--json"]
    return Contender("Halay", [rust_programs()["halay"], "bench", *arguments, *flags])


def repeating(contenders: Iterable[Contender], repeats: int) -> list[Contender]:
    timing = {"REPEATS": str(repeats), "REPEAT_MS": str(REPEAT_MS)}
    return [peer.with_settings(**timing) for peer in contenders]


def measure_benchmark(
    contender: Contender, ranks: int, sizes: Sequence[int], transport: str
) -> readings.Reading:
    before = machine.loopback_bytes()
    reading = readings.from_json_lines(run(contender, TIMEOUT_S), ranks, sizes, transport)
    if transport == "tcp":
        readings.check_tcp(reading, ranks, sizes, machine.loopback_bytes() - before)
    return reading
