"""Times a 64 MiB allreduce across hosts of 1 Gbit/s, beside iperf3, Open MPI and Gloo."""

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
from comparison.running import run

from .contenders import BYTES, Entry, gloo, halay, open_mpi
from .lab import Lab

IPERF3 = "iperf3, one card"
FLAT_RING = "Halay, flat ring"
FAST_CARD = "Halay, fast card alone"
TIMEOUT_S = 120
SYSTEM_CONGESTION_CONTROL = Path("/proc/sys/net/ipv4/tcp_congestion_control")


@dataclass(frozen=True)
class Case:
    lab: Lab
    others: Callable[[Lab], Sequence[Entry]]
    targets: Mapping[str, float]
    """The least ratio of Halay's rate to that of the fastest whose name starts so."""


@dataclass(frozen=True)
class Result:
    mbits_s: float
    sent: Sequence[float] = ()
    """By each card of one host, in buffers for each call."""


CASES = {
    "one-card": Case(
        Lab(4, 1, [1000]),
        lambda lab: [*open_mpi(lab), *gloo(lab)],
        {IPERF3: 0.95, "Open MPI": 1.0, "Gloo": 1.0},
    ),
    "two-cards": Case(
        Lab(4, 1, [1000, 1000]), lambda lab: [*open_mpi(lab), *gloo(lab)], {IPERF3: 1.8}
    ),
    "two-levels": Case(
        Lab(2, 2, [1000]), lambda lab: [halay(lab, FLAT_RING, HALAY_ALGO="ring")], {FLAT_RING: 1.3}
    ),
    "slow-card": Case(
        Lab(4, 1, [1000, 100]),
        lambda lab: [halay(lab, FAST_CARD, HALAY_IFACE="eno1")],
        {FAST_CARD: 0.99},
    ),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 100), metavar="N")
    parser.add_argument("--only", type=re.compile, default="", metavar="REGEX", help="of peers")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()!r}; choose from {', '.join(CASES)}")
    if os.geteuid() != 0:
        parser.error("the hosts are network namespaces, so this needs root")
    try:
        subprocess.run([ROOT / "scripts/install-packages", "iperf3", "iproute2"], check=True)
        met = [
            report(name, CASES[name], measure(CASES[name], options.rounds, options.only))
            for name in options.cases or CASES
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
                results.setdefault(IPERF3, []).append(Result(lab.iperf3_mbits_s()))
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
    sent = [(after - before) / BYTES / entry.calls for before, after in counts]
    sleep(entry.settle_s)
    if sum(sent) < 2 * (lab.hosts - 1) / lab.hosts:
        raise ComparisonError(f"a host sent only {sum(sent):.2f} buffers a call over the network")
    transport = "tcp" if lab.ranks_per_host == 1 else "shm+tcp"
    [time_us] = from_json_lines(output, lab.ranks, [BYTES], transport).times_us
    return Result(8 * BYTES / time_us * 2 * (lab.ranks - 1) / lab.ranks, sent)


def report(title: str, case: Case, results: Mapping[str, Sequence[Result]]) -> bool:
    """Prints a Markdown table, and returns whether every target that was measured is met."""
    rates = {name: [result.mbits_s for result in runs] for name, runs in results.items()}
    medians = {name: statistics.median(values) for name, values in rates.items()}
    print(f"\n## {title}\n\n| | Bus bandwidth (Mbit/s) | Spread | Sent by each card |")
    print("|---|--:|--:|--:|")
    for name, values in rates.items():
        sent = " + ".join(f"{buffers:.2f}" for buffers in results[name][-1].sent)
        print(f"| {name} | {medians[name]:.0f} | {min(values):.0f} to {max(values):.0f} | {sent} |")
    print()
    all_met = True
    for rival, least in case.targets.items():
        if theirs := [rate for name, rate in medians.items() if name.startswith(rival)]:
            ratio = medians["Halay"] / max(theirs)
            all_met &= ratio >= least
            verdict = "met" if ratio >= least else "MISSED"
            print(f"- Against {rival}: {ratio:.3f}, for a target of {least}: {verdict}", flush=True)
    return all_met
