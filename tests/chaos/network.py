"""Hosts from netlab, and the ways in which one can lose packets."""

import itertools
import os
import subprocess
from pathlib import Path

from .plan import HOSTS, Plan

NETLAB = Path(__file__).resolve().parents[2] / "scripts/lab/netlab"
NUMBERS = itertools.count()


class Network:
    def __init__(self, cards: int = 1, round_trip_ms: int = 0) -> None:
        self.flags = ["--nics", str(cards), "--round-trip", str(round_trip_ms)]
        # Letters only: a host's number follows.
        digits = f"{os.getpid()}{next(NUMBERS):03}"
        self.name = "chaos" + "".join(chr(ord("a") + int(digit)) for digit in digits)

    def __enter__(self) -> "Network":
        subprocess.run([NETLAB, "up", "--name", self.name, *self.flags, str(HOSTS)], check=True)
        return self

    def __exit__(self, *_: object) -> None:
        subprocess.run([NETLAB, "down", "--name", self.name], check=True)

    def on(self, host: int | str, command: list[str]) -> list[str]:
        return ["nsenter", f"--net=/run/netns/{self.name}{host}", *command]

    def as_host(self, host: int, command: list[str]) -> list[str]:
        """As `on`, and under the host's own name."""
        return [str(NETLAB), "exec", "--name", self.name, str(host), *command]

    def damage(self, plan: Plan) -> None:
        host = plan.hosts[plan.victim]
        if plan.fault == "cut":
            return self.run("-switch", f"ip link set port{host} down")
        hook, match = {
            "deaf": ("input", "iifname eno1"),
            "mute": ("output", "oifname eno1"),
            "pair": ("input", f"ip saddr 10.77.0.{plan.other_host}"),
        }[plan.fault]
        chain = f"chain loss {{ type filter hook {hook} priority 0; {match} drop; }}"
        return self.run(host, f"nft table inet chaos {{ {chain}; }}")

    def mend(self, plan: Plan) -> None:
        host = plan.hosts[plan.victim]
        if plan.fault != "cut":
            return self.run(host, "nft flush ruleset")
        self.run("-switch", f"ip link set port{host} up")
        running = "until ip link show eno1 | grep -q 'state UP'; do sleep 0.1; done"
        subprocess.run(self.on(host, ["sh", "-c", running]), check=True, timeout=60)
        for each in range(1, HOSTS + 1):
            self.run(each, "ip neigh flush all")
        return None

    def run(self, host: int | str, command: str) -> None:
        subprocess.run(self.on(host, command.split()), check=True)

    def output(self, host: int | str, command: str) -> str:
        return subprocess.check_output(self.on(host, command.split()), text=True)
