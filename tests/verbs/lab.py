"""Processes on the two guests of scripts/lab/verbs-vm. The tests run on node 0.

Each guest has mlx5_0 (down), mlx5_1 (working) and mlx5_10 (active, but reaching nobody), and on
`fabric` an address that does not depend on any of them.
"""

import itertools
import json
import os
import signal
import socket
import subprocess
import tempfile
import time
import unittest
from dataclasses import dataclass
from pathlib import Path
from xmlrpc.client import ServerProxy
from xmlrpc.server import SimpleXMLRPCServer

HALAY, PROGRAMS = os.environ["HALAY"], os.environ["PROGRAMS"]
RANKS = f"{PROGRAMS}/verbs-ranks"
ADDRESSES = ["10.99.0.1", "10.99.0.2"]
AGENT_PORT = 7000
TIMEOUT_S = 200
PACKET_BYTES = 4096
ports = itertools.count(20000)


def bench(sizes="8,1M"):
    command = [HALAY, "bench", "allreduce", "--sizes", sizes, "--json"]
    return [*command, "--repeats", "1", "-n", "1", "-w", "0", "--in-place-only"]


def after(script, command):
    """`command`, with mounts of its own, in a process that has first run the shell `script`."""
    return ["unshare", "--mount", "sh", "-ec", f'{script}; exec "$@"', "sh", *command]


class Node:
    """Runs processes on the guest that holds it."""

    def __init__(self):
        self.processes = []

    def start(self, command, settings):
        output = tempfile.TemporaryFile("w+")  # noqa: SIM115
        process = subprocess.Popen(
            command,
            env={"PATH": os.environ["PATH"], **settings},
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        self.processes.append((process, output))
        return len(self.processes) - 1

    def await_line(self, number, text):
        lines = iter(self.processes[number][0].stderr.readline, b"")
        return any(text in line.decode() for line in lines)

    def release(self, number):
        return self.processes[number][0].stdin.write(b"\n")

    def kill(self, number):
        process = self.processes[number][0]
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        return process.wait()

    def finish(self, number):
        process, output = self.processes[number]
        stderr = process.communicate(timeout=TIMEOUT_S)[1].decode()
        with output:
            output.seek(0)
            return process.returncode, output.read(), stderr


def serve():
    """Node 1's part: it does as node 0 says, until that hangs up."""
    server = SimpleXMLRPCServer((ADDRESSES[1], AGENT_PORT), logRequests=False)
    server.register_instance(Node())
    stops = []
    server.register_function(lambda: stops.append(True) or True, "stop")
    while not stops:
        server.handle_request()


def await_other_node():
    deadline = time.monotonic() + TIMEOUT_S
    while time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex((ADDRESSES[1], AGENT_PORT)) == 0:
                return
        time.sleep(0.1)
    raise TimeoutError("node 1 does not answer")


NODES = [Node(), ServerProxy(f"http://{ADDRESSES[1]}:{AGENT_PORT}")]


@dataclass
class End:
    status: int
    stdout: str
    stderr: str

    @property
    def rows(self):
        return [json.loads(line) for line in self.stdout.splitlines()]


class Guests(unittest.TestCase):
    def start(self, node, command, **settings):
        number = NODES[node].start(command, {name: str(value) for name, value in settings.items()})
        self.addCleanup(NODES[node].kill, number)
        return node, number

    def finish(self, process):
        return End(*NODES[process[0]].finish(process[1]))

    def run_on(self, node, command, **settings):
        end = self.finish(self.start(node, command, **settings))
        self.assertEqual(end.status, 0, end)
        return end

    def shell(self, node, script, undo=None):
        if undo:
            self.addCleanup(self.shell, node, undo)
        return self.run_on(node, ["sh", "-ec", script]).stdout

    def start_job(self, commands, nodes=(0, 1), **settings):
        """Starts each rank by hand, with one of `commands` on one of `nodes`."""
        coordinator = f"{ADDRESSES[0]}:{next(ports)}"
        meeting = {"HALAY_COORDINATOR": coordinator, "HALAY_SECRET": "open sesame, open sesame"}
        return [
            self.start(node, command, HALAY_RANK=rank, HALAY_SIZE=len(nodes), **meeting, **settings)
            for rank, (node, command) in enumerate(zip(nodes, commands, strict=True))
        ]

    def job(self, command, other=None, nodes=(0, 1), **settings):
        """The last rank runs the `other` command, if there is one."""
        commands = [command] * (len(nodes) - 1) + [other or command]
        return [self.finish(rank) for rank in self.start_job(commands, nodes, **settings)]

    def await_address(self, node, device, last_group):
        """Returns once the port is active, and has a GID that ends so."""
        port = f"/sys/class/infiniband/{device}/ports/1"
        gids = f"{port}/gids/[0-9]"
        ready = f"grep -q ACTIVE {port}/state && grep -q ':{last_group}$' {gids}"
        self.shell(node, f"until {ready}; do sleep 0.1; done")

    def sent_packets(self, device):
        """By node 0. The kernel would otherwise give a count that is up to 10 ms old."""
        counters = Path(f"/sys/class/infiniband/{device}/ports/1/hw_counters")
        (counters / "lifespan").write_text("0")
        return int((counters / "sent_pkts").read_text())

    def assert_passed(self, ends):
        self.assertEqual([end.status for end in ends], [0] * len(ends), ends)

    def assert_reduced(self, ends, transport, *warning):
        """Right sums over `transport`, with no warning, or one that has each of these phrases."""
        self.assert_passed(ends)
        outcomes = {(row["transport"], row["wrong"]) for row in ends[0].rows}
        self.assertEqual(outcomes, {(transport, 0)}, ends)
        lines = "".join(end.stderr for end in ends).splitlines()
        warnings = [line for line in lines if "ranks on" not in line]
        self.assertEqual(len(warnings), bool(warning), ends)
        for phrase in warning:
            self.assertIn(phrase, warnings[0])

    def assert_failed(self, ends, *phrases):
        for end in ends:
            self.assertNotEqual(end.status, 0, end)
            for phrase in phrases:
                self.assertIn(phrase, end.stderr)
