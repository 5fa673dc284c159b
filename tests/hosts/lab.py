"""Hosts as network namespaces, and a checked allreduce to run on them."""

import json
import os
import subprocess
import tempfile
import unittest
from dataclasses import dataclass
from pathlib import Path

LAB = Path(__file__).resolve().parents[2] / "scripts/lab"
# Letters only: a host's number follows.
NAME = "lab" + "".join(chr(ord("a") + int(digit)) for digit in str(os.getpid()))
BYTES = 4 << 20
TIMEOUT_S = 120
SECRET = "open sesame, open sesame"


def bench(sizes, calls=1):
    command = [os.environ["HALAY"], "bench", "allreduce", "--sizes", sizes, "--json"]
    return [*command, "--repeats", "1", "-n", str(calls), "-w", "0", "--in-place-only"]


BENCH = bench(f"8,{BYTES}")


def after(script, command):
    """`command`, in a process that has first run the shell `script`."""
    return ["sh", "-ec", f'{script}; exec "$@"', "sh", *command]


@dataclass
class End:
    status: int
    stdout: str
    stderr: str


class Cluster(unittest.TestCase):
    """Host I is named NAME<I>, and has eno1 = 10.77.0.I."""

    def up(self, hosts, *flags, script="netlab"):
        self.home = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.addCleanup(subprocess.run, [LAB / script, "down", "--name", NAME], check=True)
        count = [str(hosts)] if script == "netlab" else []
        subprocess.run([LAB / script, "up", "--name", NAME, *count, *flags], check=True)

    def start(self, host, command, **settings):
        return self.spawn([LAB / "netlab", "exec", "--name", NAME, str(host), *command], **settings)

    def spawn(self, command, **settings):
        environment = {"PATH": os.environ["PATH"], "HOME": self.home, **settings}
        process = subprocess.Popen(
            command,
            env={name: str(value) for name, value in environment.items()},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.enterContext(process)
        self.addCleanup(process.kill)
        return process

    def finish(self, process):
        stdout, stderr = process.communicate(timeout=TIMEOUT_S)
        return End(process.returncode, stdout, stderr)

    def shell(self, host, script):
        end = self.finish(self.start(host, ["sh", "-ec", script]))
        self.assertEqual(end.status, 0, end.stderr)
        return end.stdout

    def on_switch(self, command):
        subprocess.run(["ip", "netns", "exec", f"{NAME}-switch", *command.split()], check=True)

    def start_rank(self, rank, hosts, command=BENCH, **settings):
        """Starts one rank by hand. `hosts` has each rank's host."""
        identity = {"HALAY_RANK": rank, "HALAY_SIZE": len(hosts), "HALAY_SECRET": SECRET}
        meeting = {"HALAY_COORDINATOR": f"{NAME}{hosts[0]}:40000"}
        return self.start(hosts[rank], command, **(identity | meeting | settings))

    def by_hand(self, hosts, command=BENCH, **settings):
        ranks = [self.start_rank(rank, hosts, command, **settings) for rank in range(len(hosts))]
        return [self.finish(rank) for rank in ranks]

    def bring_up(self, host, interface):
        """Returns once the kernel has marked it as running."""
        running = f"ip link show {interface} | grep -q 'state UP'"
        self.shell(host, f"ip link set {interface} up; until {running}; do sleep 0.05; done")

    def drop_input(self, host, rule):
        chain = f"chain input {{ type filter hook input priority 0; {rule} drop; }}"
        self.shell(host, f"echo 'table inet wall {{ {chain}; }}' | nft -f -")

    def sent_bytes(self, host, interface):
        return int(self.shell(host, f"cat /sys/class/net/{interface}/statistics/tx_bytes"))

    def assert_reduced(self, ends, ranks, said):
        """All ended well, one group of `ranks` got right sums, and the job `said` so once."""
        self.assertEqual([end.status for end in ends], [0] * len(ends), ends)
        lines = "".join(end.stdout for end in ends).splitlines()
        rows = [json.loads(line) for line in lines if line.startswith("{")]
        self.assertEqual([(row["ranks"], row["wrong"]) for row in rows], [(ranks, 0)] * 2, ends)
        self.assertEqual("".join(end.stderr for end in ends).count(said), 1, ends)
        return rows

    def assert_failed(self, ends, *phrases):
        for end in ends:
            self.assertNotEqual(end.status, 0, end)
            for phrase in phrases:
                self.assertIn(phrase, end.stderr)
