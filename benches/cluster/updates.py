"""Times AlexNet's step by allreduce and by the parameter server, on hosts of 1 Gbit/s."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from comparison import ComparisonError
from comparison.chart import line_chart
from comparison.programs import rust_programs
from comparison.running import Contender, run

from .lab import NAME, NETLAB, Lab, on

MBITS_S = 1000
TIMEOUT_S = 600


@dataclass(frozen=True)
class Way:
    flags: Sequence[str]
    copies: Callable[[int], float]
    """The copies of the model that the last of so many hosts must send in a step."""


def _ring(hosts: int) -> float:
    return 2 * (hosts - 1) / hosts


SERVED = ("--update", "parameter-server")
WAYS = {
    "allreduce": Way((), _ring),
    "a server on every host": Way(SERVED, _ring),
    "one host only serves": Way((*SERVED, "--servers", "1"), lambda hosts: hosts - 1),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    counts = range(2, 65)
    parser.add_argument("hosts", nargs="*", type=int, help="counts, from 2 to 64 [2 4 6 8]")
    parser.add_argument("--repeats", type=int, default=1, choices=range(1, 100), metavar="N")
    parser.add_argument("--halay", metavar="PATH", help="the command, in place of a fresh build")
    parser.add_argument("--plot", type=Path, metavar="FILE.svg")
    options = parser.parse_args()
    sizes = sorted(set(options.hosts or (2, 4, 6, 8)))
    if not all(size in counts for size in sizes):
        parser.error("a count of hosts is from 2 to 64")
    if os.geteuid() != 0:
        parser.error("the hosts are network namespaces, so this needs root")
    try:
        seconds = measure(options.halay or rust_programs()["halay"], sizes, options.repeats)
        if options.plot:
            title = f"One step of AlexNet's 244 MB, on hosts of {MBITS_S / 1000:g} Gbit/s"
            options.plot.write_text(line_chart(title, ("hosts", "seconds"), sizes, seconds))
    except (ComparisonError, OSError, subprocess.CalledProcessError) as error:
        print(f"compare-updates: {error}", file=sys.stderr)
        return 1
    return 0


def measure(halay: str, sizes: Sequence[int], repeats: int) -> Mapping[str, Sequence[float]]:
    """Prints a Markdown table as it goes, with what the link's rate allows in brackets."""
    seconds: dict[str, list[float]] = {name: [] for name in WAYS}
    print(f"| Hosts | {' | '.join(WAYS)} |\n|--:|{'--:|' * len(WAYS)}")
    for hosts in sizes:
        lab, cells = Lab(hosts, 1, [MBITS_S]), []
        with lab.running():
            limit_arrivals(lab)
            for name, way in WAYS.items():
                took, least = time(lab, halay, way, repeats)
                seconds[name].append(took)
                cells.append(f"{took:.2f} s ({least:.2f})")
        print(f"| {hosts} | {' | '.join(cells)} |", flush=True)
    return seconds


def limit_arrivals(lab: Lab) -> None:
    """A lab limits only what a card sends, and all workers send to a server at once."""
    for host in range(1, lab.hosts + 1):
        limit = f"root tbf rate {MBITS_S}mbit burst 256kb latency 50ms"
        command = f"tc -n {NAME}-switch qdisc add dev port{host} {limit}"
        subprocess.run(command.split(), check=True)


def time(lab: Lab, halay: str, way: Way, repeats: int) -> tuple[float, float]:
    """The seconds of a step, and the least that it could take. The bytes must take the network."""
    hosts = ",".join(f"{NAME}{host}" for host in range(1, lab.hosts + 1))
    command = [halay, "bench", "step", "--model", "alexnet", "--json", *way.flags]
    command += ["-H", hosts, "--rsh", f"{NETLAB} rsh", "-w", "0", "-n", "1"]
    [before] = lab.sent_bytes()
    row = json.loads(run(Contender("Halay", on(1, *command, "--repeats", str(repeats))), TIMEOUT_S))
    [after] = lab.sent_bytes()
    step_bytes = way.copies(lab.hosts) * row["bytes"]
    took, least = row["time_us"] / 1e6, 8 * step_bytes / (MBITS_S * 1e6)
    if after - before < step_bytes * (1 + repeats) or took < least:
        raise ComparisonError(f"{' '.join(command)} was faster than its network")
    return took, least
