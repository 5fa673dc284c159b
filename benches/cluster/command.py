"""Times allreduces across hosts, beside iperf3, Open MPI and Gloo."""

import argparse
import os
import random
import re
import statistics
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from time import sleep

from comparison import ComparisonError
from comparison.programs import ROOT
from comparison.readings import from_json_lines
from comparison.running import exit_on_signals, run

from . import compression
from .contenders import (
    FEWEST_TIMED_CALLS,
    FORCED,
    REPEAT_MS,
    Entry,
    forced,
    gloo,
    halay,
    open_mpi,
)
from .lab import Lab

IPERF3 = "iperf3, one card"
FLAT_RING = "Halay, flat ring"
FAST_CARD = "Halay, fast card alone"
IN_THE_CLEAR = "Halay, HALAY_ENCRYPT=off"
TIMEOUT_S = 120
SYSTEM_CONGESTION_CONTROL = Path("/proc/sys/net/ipv4/tcp_congestion_control")


@dataclass(frozen=True)
class Case:
    lab: Lab
    others: Callable[[Lab], Sequence[Entry]]
    targets: Mapping[str, float]
    """The least ratio, at 64 MiB, of Halay's rate to that of the fastest whose name starts so."""
    at_every_size: Sequence[str] = ()
    """The targets that hold at the other sizes too."""


@dataclass(frozen=True)
class Result:
    mbits_s: Sequence[float]
    """At each size."""
    times_us: Sequence[float] = ()
    sent: Sequence[float] = ()
    """By each card of one host, in buffers for each call."""


def one_card(hosts: int) -> Case:
    return Case(
        Lab(hosts, 1, [1000]),
        lambda lab: [*open_mpi(lab), *gloo(lab), *forced(lab)],
        {IPERF3: 0.97, "Open MPI": 1.0, "Gloo": 1.0, FORCED: 1 / 1.1},
        at_every_size=["Open MPI", "Gloo", FORCED],
    )


CASES = {
    "four-hosts": one_card(4),
    "eight-hosts": one_card(8),
    "two-cards": Case(
        Lab(4, 1, [1000, 1000]), lambda lab: [*open_mpi(lab), *gloo(lab)], {IPERF3: 1.8}
    ),
    "two-levels": Case(
        Lab(2, 2, [1000]),
        lambda lab: [halay(lab, FLAT_RING, HALAY_ALGO="ring"), *open_mpi(lab)],
        {FLAT_RING: 1.3, "Open MPI": 1.0},
    ),
    "unlimited-cards": Case(
        Lab(2, 1, [0]),
        lambda lab: [halay(lab, IN_THE_CLEAR, HALAY_ENCRYPT="off"), *open_mpi(lab), *gloo(lab)],
        {"Open MPI": 1.0, "Gloo": 1.0},
        at_every_size=["Open MPI", "Gloo"],
    ),
    "long-link": Case(Lab(2, 1, [1000], round_trip_ms=50), lambda _: [], {IPERF3: 0.9}),
    "slow-card": Case(
        Lab(4, 1, [1000, 100]),
        lambda lab: [halay(lab, FAST_CARD, HALAY_IFACE="eno1")],
        {FAST_CARD: 0.99},
    ),
}


def main() -> int:
    exit_on_signals()
    parser = argparse.ArgumentParser(description=__doc__)
    names = [*CASES, *compression.CASES]
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(names)}")
    parser.add_argument("--plots", type=Path, metavar="DIR", help="for those of training")
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 100), metavar="N")
    parser.add_argument("--only", type=re.compile, default="", metavar="REGEX", help="of peers")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(names):
        parser.error(f"there is no case {unknown.pop()!r}; choose from {', '.join(names)}")
    if os.geteuid() != 0:
        parser.error("the hosts are network namespaces, so this needs root")
    try:
        subprocess.run([ROOT / "scripts/install-packages", "iperf3", "iproute2"], check=True)
        met = [
            report(name, CASES[name], measure(CASES[name], options.rounds, options.only))
            if name in CASES
            else compression.CASES[name](options.rounds, options.plots)
            for name in options.cases or names
        ]
    except (ComparisonError, subprocess.CalledProcessError) as error:
        print(f"compare-hosts: {error}", file=sys.stderr)
        return 1
    return 0 if all(met) else 1


def measure(case: Case, rounds: int, only: re.Pattern[str]) -> dict[str, list[Result]]:
    lab = case.lab
    entries = [halay(lab), *(e for e in case.others(lab) if only.search(e.contender.name))]
    results: dict[str, list[Result]] = {entry.contender.name: [] for entry in entries}
    with lab.running():
        for _ in range(rounds):
            if IPERF3 in case.targets:
                rates = [lab.iperf3_mbits_s()] * len(lab.sizes)
                results.setdefault(IPERF3, []).append(Result(rates))
            for entry in random.sample(entries, len(entries)):
                try:
                    results[entry.contender.name].append(time(lab, entry))
                except ComparisonError as error:
                    raise ComparisonError(f"{entry.contender.name}: {error}") from error
    return results


def time(lab: Lab, entry: Entry) -> Result:
    """Raises unless the counters show that the bytes took the network."""
    usual = SYSTEM_CONGESTION_CONTROL.read_text().strip()
    lab.use_congestion_control("reno" if entry.reno else usual)
    before = lab.sent_bytes()
    output = run(entry.contender, TIMEOUT_S)
    counts = zip(before, lab.sent_bytes(), strict=True)
    sleep(entry.settle_s)
    transport = "tcp" if lab.ranks_per_host == 1 else "shm+tcp"
    sizes, bus_bits = list(lab.sizes.values()), 8 * 2 * (lab.ranks - 1) / lab.ranks
    times_us = from_json_lines(output, lab.ranks, sizes, transport).times_us
    # The calls that fill a repeat are estimated, to about 1% of all bytes.
    further = [max(0, 1e3 * REPEAT_MS // us - FEWEST_TIMED_CALLS) for us in times_us]
    if not all(lab.mbits_s):
        # Gloo stops after a few calls, so only the fewest can be counted on.
        further = [0] * len(sizes)
    reduced = sum(size * (entry.calls + more) for size, more in zip(sizes, further, strict=True))
    sent = [(after - before) / reduced for before, after in counts]
    if sum(sent) < 0.97 * 2 * (lab.hosts - 1) / lab.hosts:
        raise ComparisonError(f"a host sent only {sum(sent):.2f} buffers a call over the network")
    rates = [bus_bits * size / us for size, us in zip(sizes, times_us, strict=True)]
    return Result(rates, times_us, sent)


def report(title: str, case: Case, results: Mapping[str, Sequence[Result]]) -> bool:
    """Prints a Markdown table, and returns whether every target that was measured is met."""
    sizes, is_limited = list(case.lab.sizes), all(case.lab.mbits_s)
    unit = "Bus bandwidth (Mbit/s)" if is_limited else "Time (µs)"
    print(f"\n## {title}\n\n| {unit} | {' | '.join(sizes)} | Sent by each card |")
    print(f"|---|{'--:|' * (len(sizes) + 1)}")
    medians = {}
    for name, runs in results.items():
        by_size = list(zip(*(result.mbits_s for result in runs), strict=True))
        medians[name] = dict(zip(sizes, map(statistics.median, by_size), strict=True))
        shown = by_size if is_limited else zip(*(result.times_us for result in runs), strict=True)
        digits = ".0f" if is_limited else ".1f"
        cells = [
            f"{statistics.median(r):{digits}} ({min(r):{digits}} to {max(r):{digits}})"
            for r in shown
        ]
        sent = " + ".join(f"{buffers:.2f}" for buffers in runs[-1].sent)
        print(f"| {name} | {' | '.join(cells)} | {sent} |")
    print()
    all_met = True
    for rival, least in case.targets.items():
        for size in sizes[0 if rival in case.at_every_size else -1 :]:
            if theirs := [rates[size] for name, rates in medians.items() if name.startswith(rival)]:
                ratio = medians["Halay"][size] / max(theirs)
                all_met &= ratio >= least
                verdict = f"for a target of {least:.2f}: {'met' if ratio >= least else 'MISSED'}"
                print(f"- Against {rival} at {size}: {ratio:.3f}, {verdict}", flush=True)
    return all_met
