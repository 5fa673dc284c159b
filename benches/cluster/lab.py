"""Hosts as network namespaces, each with one or two network cards."""

import json
import os
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean

from comparison.programs import ROOT

NETLAB = str(ROOT / "scripts/lab/netlab")
# Letters only: a host's number follows.
NAME = "bench" + "".join(chr(ord("a") + int(digit)) for digit in str(os.getpid()))
CARDS = ("eno1", "eno2")


@dataclass(frozen=True)
class Lab:
    hosts: int
    ranks_per_host: int
    mbits_s: Sequence[int]
    """What each of a host's cards can send, or 0 for no limit."""
    round_trip_ms: int = 0

    @property
    def sizes(self) -> Mapping[str, int]:
        """Small calls would measure only the limiter's burst."""
        large = {"1 MiB": 1 << 20, "16 MiB": 16 << 20, "64 MiB": 64 << 20}
        small = {"8 B": 8, "1 KiB": 1 << 10, "16 KiB": 16 << 10, "256 KiB": 256 << 10}
        return large if all(self.mbits_s) else small | large

    @property
    def ranks(self) -> int:
        return self.hosts * self.ranks_per_host

    @property
    def cards(self) -> Sequence[str]:
        return CARDS[: len(self.mbits_s)]

    @contextmanager
    def running(self) -> Iterator[None]:
        flags = ["--name", NAME, "--nics", str(len(self.cards))]
        flags += ["--round-trip", str(self.round_trip_ms)]
        subprocess.run([NETLAB, "up", str(self.hosts), *flags], check=True)
        try:
            for card, rate in zip(self.cards, self.mbits_s, strict=True):
                limit = f"tbf rate {rate}mbit burst 256kb latency 50ms"
                if rate:
                    self._on_all(f"tc qdisc add dev {card} root {limit}")
            yield
        finally:
            subprocess.run([NETLAB, "down", "--name", NAME], check=True)

    def use_congestion_control(self, name: str) -> None:
        self._on_all(f"echo {name} > /proc/sys/net/ipv4/tcp_congestion_control")

    def sent_bytes(self) -> list[int]:
        """The counter of each of the last host's cards."""
        files = [f"/sys/class/net/{card}/statistics/tx_bytes" for card in self.cards]
        counters = subprocess.check_output(on(self.hosts, "cat", *files))
        return [int(line) for line in counters.split()]

    def iperf3_mbits_s(self) -> float:
        """What one connection delivers over the first card, once it is up to speed.

        The processor limits a switch that delays, so there it is the mean of both ways at once.
        """
        flags = "--bidir --omit 4 --time 4" if self.round_trip_ms else "--omit 1 --time 2"
        serve = on(2, "iperf3", "--server", "--one-off", "--forceflush")
        with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
            try:
                next(line for line in server.stdout or () if "listening" in line)
                send = on(1, *f"iperf3 --client {NAME}2 {flags} --json".split())
                report = json.loads(subprocess.check_output(send))
            finally:
                server.kill()
        ways = [sums for name, sums in report["end"].items() if name.startswith("sum_received")]
        return fmean(sums["bits_per_second"] for sums in ways) / 1e6

    def _on_all(self, script: str) -> None:
        for host in range(1, self.hosts + 1):
            subprocess.run(on(host, "sh", "-ec", script), check=True)


def on(host: int, *command: str) -> list[str]:
    return [NETLAB, "exec", "--name", NAME, str(host), *command]
