"""Running one job, and striking it."""

import contextlib
import os
import queue
import re
import secrets
import select
import signal
import subprocess
import threading
import time
from collections import defaultdict
from dataclasses import dataclass, field

from .network import Network
from .plan import LOSSES, SIGNALS, Plan

PEER_TIMEOUT_S = 2
START_TIMEOUT_S = 6
# A job that is still there so long after its fault hangs.
HANG_S = 40


@dataclass
class Tools:
    rank: str
    halay: str
    scale: float = 1.0


@dataclass
class Story:
    """What became of a job."""

    struck_at: float = 0.0
    # What each rank printed, and under the key None the launcher.
    lines: dict[int | None, list[str]] = field(default_factory=lambda: defaultdict(list))
    hangs: bool = False
    orphans: list[int] = field(default_factory=list)


class Job(contextlib.ExitStack):
    def __init__(self, plan: Plan, tools: Tools, network: Network | None) -> None:
        super().__init__()
        self.plan, self.tools, self.network = plan, tools, network
        self.story = Story()
        self.lines: queue.Queue[tuple[int | None, str | None]] = queue.Queue()
        self.running: set[int | None] = set()
        # Each rank, and under a launcher its keeper: the pid, and a handle that outlasts that.
        self.handles: dict[int, list[tuple[int, int]]] = {}
        self.shared = {
            "PATH": os.environ["PATH"],
            "HALAY_LOG": "warn",
            "HALAY_TRANSPORT": plan.transport,
            "HALAY_PEER_TIMEOUT": str(PEER_TIMEOUT_S * tools.scale),
            # Only a fault in start-up needs the short limit, which a loaded machine could overrun.
            "HALAY_START_TIMEOUT": str(
                (START_TIMEOUT_S if plan.phase == "start-up" else HANG_S) * tools.scale
            ),
        }

    def play(self) -> Story:
        plan, story = self.plan, self.story
        self.start()
        self.follow(lambda: "mark" in story.lines[plan.victim])
        time.sleep(plan.delay_s * self.tools.scale)
        self.strike()
        spared = {plan.victim} if plan.fault == "stop" else set()
        story.hangs = not self.follow(lambda: self.running <= spared)
        if plan.has_launcher and not story.hangs:
            handles = [handle for own in self.handles.values() for handle in own]
            story.orphans = [pid for pid, handle in handles if not has_ended(handle)]
        return story

    def start(self) -> None:
        plan, size = self.plan, len(self.plan.hosts)
        program = [self.tools.rank, plan.phase, str(plan.seed), str(self.tools.scale)]
        if plan.has_launcher:
            return self.spawn(None, [self.tools.halay, "run", "-np", str(size), *program], {})
        token = secrets.token_hex(16)
        # Packets of an earlier job may still be about, so each has a port of its own.
        port = 20000 + plan.seed % 10000
        meeting = f"10.77.0.{plan.hosts[0]}:{port}" if plan.hosts[0] else f"@chaos-{token[:16]}"
        for rank, host in enumerate(plan.hosts):
            own = {"RANK": rank, "SIZE": size, "COORDINATOR": meeting, "SECRET": token}
            command = self.network.on(host, program) if host and self.network else program
            self.spawn(rank, command, {f"HALAY_{name}": str(value) for name, value in own.items()})
        return None

    def spawn(self, rank: int | None, command: list[str], settings: dict[str, str]) -> None:
        process = subprocess.Popen(
            command,
            env=self.shared | settings,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.callback(process.wait)
        self.callback(process.kill)
        self.running.add(rank)

        def read() -> None:
            assert process.stdout
            with process.stdout:
                for line in process.stdout:
                    self.lines.put((rank, line.rstrip("\n")))
            self.lines.put((rank, None))

        threading.Thread(target=read, daemon=True).start()

    def follow(self, is_enough) -> bool:
        """Takes lines until `is_enough`, and returns whether that came about."""
        deadline = time.monotonic() + HANG_S * self.tools.scale
        while self.running and not is_enough():
            try:
                rank, line = self.lines.get(timeout=max(0, deadline - time.monotonic()))
            except queue.Empty:
                return False
            if line is None:
                self.running.discard(rank)
                continue
            if tagged := re.fullmatch(r"\[ *(\d+)\] (.*)", line):
                rank, line = int(tagged[1]), tagged[2]
            self.story.lines[rank].append(line)
            if line.startswith("pids ") and rank is not None:
                self.hold(rank, [int(pid) for pid in line.split()[1:]])
        return True

    def hold(self, rank: int, pids: list[int]) -> None:
        for pid in pids if self.plan.has_launcher else pids[:1]:
            with contextlib.suppress(ProcessLookupError):
                handle = os.pidfd_open(pid)
                self.callback(os.close, handle)
                self.callback(send, handle, signal.SIGKILL)
                self.handles.setdefault(rank, []).append((pid, handle))

    def strike(self) -> None:
        plan = self.plan
        if plan.fault in LOSSES and self.network:
            self.callback(self.network.mend, plan)
            self.network.damage(plan)
        self.story.struck_at = time.time()
        if plan.fault in SIGNALS:
            for _, handle in self.handles.get(plan.victim, [])[:1]:
                send(handle, signal.SIGKILL if plan.fault == "kill" else signal.SIGSTOP)


def send(handle: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        signal.pidfd_send_signal(handle, number)


def has_ended(handle: int) -> bool:
    return bool(select.select([handle], [], [], 0)[0])
