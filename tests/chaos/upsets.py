"""Faults of the network that end by themselves, and a job that must outlast them."""

import contextlib
import os
import queue
import random
import re
import secrets
import subprocess
import threading
import time
from collections import defaultdict

from .network import Network

HOSTS = (1, 1, 2, 3)
CARDS = ("eno1", "eno2")
# A job that prints nothing for so long hangs.
HANG_S = 60
ROUTINE = "step|paused|started|halay: (warning: a connection|the path)"


class Job(contextlib.ExitStack):
    """Ranks of healing-rank, each on its host of `hosts`."""

    def __init__(self, network: Network, program: list[str], hosts=HOSTS, **settings) -> None:
        super().__init__()
        self.lines: dict[int, list[str]] = defaultdict(list)
        self.news: queue.Queue[tuple[int, str | None]] = queue.Queue()
        self.running, self.ranks = set(range(len(hosts))), []
        shared = {"SIZE": len(hosts), "SECRET": secrets.token_hex(16), **settings}
        shared["COORDINATOR"] = f"10.77.0.{hosts[0]}:{20000 + secrets.randbelow(10000)}"
        for rank, host in enumerate(hosts):
            own = {f"HALAY_{name}": str(value) for name, value in (shared | {"RANK": rank}).items()}
            process = subprocess.Popen(
                network.as_host(host, program),
                env={"PATH": os.environ["PATH"], **own},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            self.enter_context(process)
            self.callback(process.kill)
            self.ranks.append(process)
            threading.Thread(target=self.read, args=(rank, process.stdout), daemon=True).start()
        self.follow(lambda: all("started" in self.lines[rank] for rank in range(len(hosts))))

    def read(self, rank: int, output) -> None:
        with contextlib.suppress(ValueError):
            for line in output:
                self.news.put((rank, line.rstrip("\n")))
        self.news.put((rank, None))

    def follow(self, is_enough) -> bool:
        """Takes lines until `is_enough`, and returns whether that came about."""
        while self.running and (not self.news.empty() or not is_enough()):
            try:
                rank, line = self.news.get(timeout=HANG_S)
            except queue.Empty:
                return False
            if line is None:
                self.running.discard(rank)
            else:
                self.lines[rank].append(line)
        return is_enough()

    def said(self, rank: int, start: str) -> list[str]:
        return [line for line in self.lines[rank] if line.startswith(start)]

    def await_steps(self, count: int) -> bool:
        self.follow(lambda: True)
        wanted = len(self.said(0, "step")) + count
        return self.follow(lambda: len(self.said(0, "step")) >= wanted)

    def stop(self) -> None:
        self.ranks[0].stdin.close()

    def finish(self) -> bool:
        """Returns whether every rank ended well."""
        self.stop()
        has_ended = self.follow(lambda: not self.running)
        return has_ended and all(rank.wait() == 0 for rank in self.ranks)

    def remarks(self) -> str:
        lines = [(rank, line) for rank, own in self.lines.items() for line in own]
        said = [(rank, line) for rank, line in lines if not re.match(ROUTINE, line)]
        return "\n".join(f"[{rank}] {line}" for rank, line in said)


def sockets(network: Network, host: int) -> list[list[str]]:
    """The two addresses of each connection from `host` to another."""
    rows = network.output(host, "ss -tnH state established ! dst 127.0.0.1").splitlines()
    ends = [row.replace("[::ffff:", "").replace("]", "").split()[2:4] for row in rows]
    return [[near, far] for near, far in ends if not far.startswith("127.")]


def reset(network: Network, host: int, chosen: list[list[str]]) -> None:
    if chosen:
        match = " or ".join(f"( src {near} and dst {far} )" for near, far in chosen)
        network.output(host, f"ss -KtH {match}")


@contextlib.contextmanager
def rule(network: Network, host: int, hook: str, text: str):
    table = f"inet upset{secrets.token_hex(4)}"
    chain = f"chain upset {{ type filter hook {hook} priority 0; {text}; }}"
    network.run(host, f"nft table {table} {{ {chain}; }}")
    try:
        yield
    finally:
        network.run(host, f"nft delete table {table}")


def changed_bytes(network: Network, host: int, offset: int, packets: int = 1):
    """veth checks no TCP checksum, so this stands for damage that gets past it."""
    match = f"oifname != lo meta l4proto tcp meta length gt {52 + offset}"
    change = f"limit rate 1/hour burst {packets} packets @th,{8 * (32 + offset)},8 set 0x55"
    return rule(network, host, "output", f"{match} {change}")


@contextlib.contextmanager
def lost_card(network: Network, host: int, card: int, is_noticed: bool):
    """The host itself notices if its card is down, but not if the switch drops its frames."""
    if not is_noticed:
        with rule(network, host, "input", f"iifname {CARDS[card]} drop"):
            yield
        return
    network.run(host, f"ip link set {CARDS[card]} down")
    try:
        yield
    finally:
        network.run(host, f"ip link set {CARDS[card]} up")


def outage(network: Network, host: int, hook: str = "input"):
    return rule(network, host, hook, f"{hook[0]}ifname != lo drop")


def strike(network: Network, dice: random.Random, fault: str, longest_s: float, meanwhile) -> None:
    """Makes one fault, and calls `meanwhile` while it lasts or just after."""
    host, lasting_s = dice.choice(HOSTS), dice.uniform(0, longest_s)
    if fault.startswith("reset"):
        chosen = sockets(network, host)
        reset(
            network,
            host,
            chosen if fault == "reset all" else dice.sample(chosen, min(1, len(chosen))),
        )
        return meanwhile()
    if fault == "changed bytes":
        offset = dice.choice([0, 1, 3, 9, 30, 60, 1000, 8000])
        struck, lasting_s = changed_bytes(network, host, offset, dice.choice([1, 1, 5])), 0.15
    elif fault == "lost card":
        struck = lost_card(network, host, dice.randrange(len(CARDS)), dice.random() < 0.5)
    else:
        struck = outage(network, host, dice.choice(["input", "output"]))
        lasting_s = dice.choice([lasting_s, longest_s])
    with struck:
        end = time.monotonic() + lasting_s
        meanwhile()
        time.sleep(max(0, end - time.monotonic()))
    return None
