"""What others can see of a job's traffic, and what its user sees when the network fails."""

import json
import os
import signal
import subprocess
import time
import unittest

from .network import Network
from .upsets import Job, changed_bytes, lost_card, reset, rule, sockets

PROGRAMS = os.environ["PROGRAMS"]
MARKS = [b"a tensor's bytes", b"a tensor's name", b"an object's text", b"a message's bytes"]
# It copies every frame of a switch to its output, until its input ends.
CAPTURE = """
import select, socket, sys
tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
tap.setsockopt(socket.SOL_SOCKET, 33, 64 << 20)
print(flush=True)
while tap in select.select([tap, sys.stdin], [], [])[0]:
    sys.stdout.buffer.write(tap.recv(1 << 17))
"""


def program(mode):
    return [f"{PROGRAMS}/healing-rank", mode]


class Encryption(unittest.TestCase):
    def overheard(self, **settings):
        """Which marks a switch sees, and the job's first line."""
        with Network() as network:
            command = network.on("-switch", ["python3", "-c", CAPTURE])
            tap = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
            )
            with tap:
                tap.stdout.readline()
                with Job(network, program("marks"), (1, 2), **settings) as job:
                    self.assertTrue(job.finish(), job.remarks())
                frames = tap.communicate()[0]
        self.assertIn(b"HALAY", frames)
        return [mark for mark in MARKS if mark in frames], job.lines[0][0]

    def test_nothing_shows_by_default(self):
        seen, first_line = self.overheard()
        self.assertEqual(seen, [])
        self.assertNotIn("clear", first_line)

    def test_only_tensors_show_with_encryption_off(self):
        seen, first_line = self.overheard(ENCRYPT="off")
        self.assertEqual(seen, MARKS[:1])
        self.assertIn("tensors travel between hosts in the clear, since HALAY_ENCRYPT", first_line)

    def test_a_call_on_bytes_still_meets_a_different_call(self):
        with Network() as network, Job(network, program("mismatch"), ENCRYPT="off") as job:
            self.assertFalse(job.finish())
        for rank in range(4):
            self.assertIn(
                "ranks disagree on the length and type", job.lines[rank][-1], job.remarks()
            )


class Healing(unittest.TestCase):
    def start(self, mode="steady", hosts=(1, 2), **settings):
        self.job = self.enterContext(Job(self.network, program(mode), hosts, **settings))

    def setUp(self):
        self.network = self.enterContext(Network(cards=2))

    def await_line(self, text):
        def found():
            return [line for line in self.job.said(0, "halay: ") if text in line]

        self.assertTrue(self.job.follow(lambda: bool(found())), self.job.remarks())
        return found()[0]

    def sent_bytes(self, card):
        links = json.loads(self.network.output(1, f"ip -json -statistics link show {card}"))
        return links[0]["stats64"]["tx"]["bytes"]

    def await_traffic(self, card):
        wanted, deadline = self.sent_bytes(card) + (8 << 20), time.monotonic() + 60
        while self.sent_bytes(card) < wanted:
            self.assertLess(time.monotonic(), deadline, self.job.remarks())

    def status(self):
        return self.network.output(2, f"{PROGRAMS}/halay status")

    def test_a_lost_card_is_one_warning_and_is_used_again_once_it_is_back(self):
        self.start()
        self.await_traffic("eno2")
        self.assertNotIn("reconnections", self.status())
        a, b = (f"{self.network.name}{host}" for host in (1, 2))
        with lost_card(self.network, 2, 1, is_noticed=False):
            warning = self.await_line("warning")
            self.await_traffic("eno1")
        self.assertIn(f"between {a} (eno2) and {b} (eno2) went silent", warning)
        self.assertIn(f"resumed between {a} (eno1) and {b} (eno1)", warning)
        self.await_line(f"the path between {a} (eno2) and {b} (eno2) works again")
        self.await_traffic("eno2")
        self.assertRegex(self.status(), r"reconnections: \d+, on ranks 0-1")
        self.assertTrue(self.job.finish(), self.job.remarks())
        self.assertEqual(len([line for line in self.job.lines[0] if "(eno2) went" in line]), 1)

    def test_damage_is_told_from_a_reset(self):
        self.start()
        self.await_traffic("eno1")
        with changed_bytes(self.network, 2, 8000, packets=3):
            self.assertIn("damaged bytes", self.await_line("warning"))
        self.assertTrue(self.job.finish(), self.job.remarks())

    def test_only_one_end_need_be_able_to_dial(self):
        """Rank 9 cannot fetch the roster from rank 1 either, and asks rank 0."""
        wall = "ip saddr { 10.77.0.3 , 10.77.1.3 } tcp flags == syn drop"
        with rule(self.network, 2, "input", wall):
            self.start("0", (1, 2, 1, 1, 1, 1, 1, 1, 2, 3), PEER_TIMEOUT=60)
            self.assertTrue(self.job.await_steps(1), self.job.remarks())
            reset(self.network, 3, sockets(self.network, 3))
            self.await_line("was reset")
            self.assertTrue(self.job.finish(), self.job.remarks())

    def test_a_rank_that_was_stopped_for_a_while_is_no_fault_of_the_network(self):
        self.start()
        self.await_traffic("eno1")
        self.job.ranks[1].send_signal(signal.SIGSTOP)
        # Its peer takes the silence for a fault, and dials.
        known = len(sockets(self.network, 1))
        while len(sockets(self.network, 1)) <= known:
            self.assertIsNone(self.job.ranks[0].poll())
        self.job.ranks[1].send_signal(signal.SIGCONT)
        self.await_traffic("eno1")
        self.assertTrue(self.job.finish(), self.job.remarks())
        self.assertEqual(self.job.said(0, "halay: warning"), [])

    def test_the_last_bytes_of_a_rank_that_calls_exit_arrive(self):
        for card in ("eno1", "eno2"):
            self.network.run(
                1, f"tc qdisc add dev {card} root tbf rate 40mbit burst 32k latency 1s"
            )
        self.start("exit")
        self.assertTrue(self.job.finish(), self.job.remarks())
        self.assertIn("done", self.job.lines[1])
