"""The cases that time one ordered allreduce."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from . import machine, peers, readings
from .case import SIZES, Case, halay_bench, measure_benchmark, sweep
from .ratios import Target
from .running import Contender

CROWDS = (3, 4, 8)
ALGORITHMS = ("exchange", "circulant", "ring", "tree", "star")


def shm(fresh: bool = False) -> Case:
    case = sweep(
        f"Shared memory, 2 ranks{', rewritten before each call' * fresh}",
        Target(each_row=1.25, geometric_mean=1.9),
        peers.every_mpi(2, list(SIZES), "shm"),
        ranks=2,
        transport="shm",
        repeats=3,
        flags=["--fresh"] * fresh,
    )
    return replace(case, peers=[peer.with_settings(FRESH=str(int(fresh))) for peer in case.peers])


def shared_buffer() -> Case:
    sizes = ["64K", "1M", "16M"]
    return sweep(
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
    return sweep(
        "TCP on loopback, 2 ranks",
        Target(each_row=1.05, geometric_mean=1.35),
        peers.every_mpi(2, list(SIZES), "tcp"),
        ranks=2,
        transport="tcp",
        repeats=3,
    )


def crowded(ranks: int) -> Case:
    case = sweep(
        f"{ranks} ranks on 2 cores",
        Target(geometric_mean=1.7),
        peers.crowded_mpis(ranks, list(SIZES)),
        ranks=ranks,
        transport="shm",
        repeats=1,
    )
    return _on_two_cores(case)


def busy_core() -> Case:
    """A peer may do best spinning on a core of its own, or yielding, so it runs both ways."""
    yielding = peers.crowded_mpis(2, list(SIZES))
    mpis = [*peers.every_mpi(2, list(SIZES), "shm")]
    mpis += [replace(peer, name=f"{peer.name}, unbound") for peer in yielding]
    title = "2 ranks on 2 cores, one of which is busy"
    case = _on_two_cores(sweep(title, Target(geometric_mean=1.7), mpis, 2, "shm", repeats=3))

    def beside_computing(contender: Contender) -> readings.Reading:
        with machine.second_core_busy():
            return case.measure(contender)

    return replace(case, measure=beside_computing)


def automatic(ranks: int, transport: str) -> Case:
    """Halay against itself, with each algorithm forced."""
    title = f"The automatic algorithm, {ranks} ranks over {transport}"
    case = sweep(title, Target(each_row=1 / 1.1), [], ranks, transport, repeats=1)
    forced = [replace(case.halay.with_settings(HALAY_ALGO=name), name=name) for name in ALGORITHMS]
    return _on_two_cores(replace(case, peers=forced))


def huge() -> Case:
    """Halay against itself. Both times are for 64 MiB, so 12 times as long is a ratio of 10/12."""
    ranks, unit = 2, 64 << 20
    sizes = {"Halay with 640 MiB": 10 * unit, "Halay with 64 MiB": unit}
    large, small = (replace(single(size, ranks), name=name) for name, size in sizes.items())

    def per_unit(contender: Contender) -> readings.Reading:
        size = sizes[contender.name]
        [time_us] = measure_benchmark(contender, ranks, [size], "shm").times_us
        return readings.Reading([time_us * unit / size])

    title = "640 MiB against 64 MiB, 2 ranks"
    return Case(title, ["each 64 MiB"], Target(each_row=10 / 12), large, [small], per_unit)


def single(size: int, ranks: int) -> Contender:
    """Halay at one size."""
    return halay_bench(["allreduce", "--sizes", str(size), "--in-place-only"], ranks, repeats=1)


PEER_CASES: dict[str, Callable[[], Case]] = {
    "shm": shm,
    "shm-fresh": partial(shm, fresh=True),
    "shared-buffer": shared_buffer,
    "tcp": tcp,
    **{f"crowded-{ranks}": partial(crowded, ranks) for ranks in CROWDS},
    "busy-core": busy_core,
}
OWN_CASES: dict[str, Callable[[], Case]] = {
    "auto-shm": partial(automatic, 2, "shm"),
    "auto-tcp": partial(automatic, 2, "tcp"),
    **{f"auto-{ranks}": partial(automatic, ranks, "shm") for ranks in CROWDS},
    "huge": huge,
}


def _on_two_cores(case: Case) -> Case:
    taskset = ["taskset", "--cpu-list", machine.two_cores()]
    halay, *others = (
        replace(contender, command=[*taskset, *contender.command])
        for contender in (case.halay, *case.peers)
    )
    return replace(case, halay=halay, peers=others)
