"""Faults of the network that the seeds might miss, and `halay status` across users and hosts."""

import json
import os
import re
import subprocess
import unittest
from dataclasses import replace

from .job import Job, Story, Tools
from .judge import complaints, failures
from .network import Network
from .plan import Plan

TOOLS = Tools(f"{os.environ['PROGRAMS']}/chaos-rank", f"{os.environ['PROGRAMS']}/halay")
PLAN = Plan(1, "cut", "transfer", "auto", hosts=(1, 2, 3, 3), victim=1)

# It tries the rank's socket as another user, and prints how many bytes it is told.
STRANGER = """
import os, socket, sys
os.setuid(65534)
with socket.socket(socket.AF_UNIX) as stranger:
    stranger.connect("\\0" + sys.argv[1])
    print(len(stranger.recv(100)))
"""


class Scenarios(unittest.TestCase):
    def setUp(self):
        self.network = self.enterContext(Network())

    def verdicts(self, plan):
        with Job(plan, TOOLS, self.network) as job:
            story = job.play()
        self.assertEqual(complaints(plan, story), [], story)
        return [(error.loss, sorted(error.named)) for error in failures(plan, story)]

    def test_a_rank_that_loses_all_packets_is_named_by_all_and_by_itself(self):
        for victim, fault in [(0, "cut"), (1, "deaf")]:
            plan = replace(PLAN, victim=victim, fault=fault)
            self.assertEqual(self.verdicts(plan), [("Unreachable", [victim])] * 4)

    def test_loss_between_two_hosts_names_both_ends(self):
        # Heartbeats pass between ranks 0 and 1, and only data between ranks 1 and 2.
        plan = replace(PLAN, fault="pair", hosts=(1, 2, 3))
        self.assertEqual(self.verdicts(replace(plan, other_host=1)), [("BrokenPath", [0, 1])] * 3)
        self.assertEqual(self.verdicts(replace(plan, other_host=3)), [("NoProgress", [1, 2])] * 3)

    def test_status_spans_hosts_and_is_closed_to_other_users(self):
        def on_host_3(*command):
            command = self.network.on(3, list(command))
            return subprocess.run(command, check=True, capture_output=True, text=True).stdout

        with Job(replace(PLAN, phase="negotiation"), TOOLS, self.network) as job:
            job.shared["HALAY_PEER_TIMEOUT"] = "0"
            job.start()
            job.follow(lambda: all("mark" in job.story.lines[rank] for rank in range(4)))
            name = re.findall(r"@(halay-status-\S+)", on_host_3("cat", "/proc/net/unix"))[0]
            self.assertEqual(on_host_3("python3", "-c", STRANGER, name), "0\n")
            job.strike()
            status = json.loads(on_host_3(TOOLS.halay, "status", "--json"))
        states = [rank["state"] for rank in status["ranks"]]
        self.assertEqual(states, ["in-call", "unreachable", "in-call", "in-call"])
        self.assertEqual((status["local_ranks"], status["most_waited_for"]), ([2, 3], 1))


class Judge(unittest.TestCase):
    def test_it_finds_each_kind_of_bad_ending(self):
        def judged(line, **facts):
            story = Story(**facts)
            story.lines[0].append(line)
            return " ".join(complaints(replace(PLAN, fault="kill", hosts=(0, 0)), story))

        self.assertEqual(judged("failed 1|PeerLost|Some(Died)|[1]|rank 1 ended"), "")
        self.assertIn("wrong blame", judged("failed 1|PeerLost|Some(Died)|[0]|rank 0 ended"))
        self.assertIn("wrong blame", judged("failed 1|Start|None|[]|ranks 0-1 did not arrive"))
        self.assertIn("wrong sum", judged("wrong"))
        self.assertIn("no word", judged("mark"))
        self.assertIn("hang", judged("done", hangs=True))
        self.assertIn("orphans", judged("done", orphans=[7]))
