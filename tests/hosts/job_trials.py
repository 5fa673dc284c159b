"""Causes that `halay status` and `halay explain` must name. They need `steps` beside `halay`."""

import json
import time

from .card_trials import HALAY
from .lab import NAME, Cluster

STEPS = HALAY.with_name("steps")
# What `halay status` says covers the last 5 s, and its rates up to a second more.
WINDOW_S = 6.5


class JobTrial(Cluster):
    def begin(self, before=(), **settings):
        """Starts three or four hosts' ranks, and returns them once they take steps."""
        hosts = list(range(1, self.random.choice([4, 5])))
        self.up(len(hosts), "--rate", "100mbit")
        self.victim, self.other = self.random.sample(range(len(hosts)), 2)
        for script in before:
            self.shell(hosts[self.victim], script)
        command = [STEPS, self.random.choice(["ordered", "named"]), self.home / "fault"]
        ranks = [self.start_rank(rank, hosts, command, **settings) for rank in range(len(hosts))]
        self.assertEqual([rank.stdout.readline() for rank in ranks], ["started\n"] * len(hosts))
        return ranks

    def plant(self, fault):
        (self.home / "draft").write_text(fault)
        (self.home / "draft").rename(self.home / "fault")

    def verdict(self):
        """That of one look, once all that it covers has come after now."""
        time.sleep(WINDOW_S)
        self.status = json.loads(self.shell(1, f"{HALAY} status --json"))
        slow = [(link["from"], link["to"]) for link in self.status["slow_links"]]
        return self.status["most_waited_for"], slow

    def healthy_job(self):
        self.begin()
        self.assertEqual(self.verdict(), (None, []), self.status)

    def late_rank_that_changes(self):
        self.begin()
        for rank in (self.victim, self.other):
            self.plant(f"late {rank}")
            self.assertEqual(self.verdict(), (rank, []), self.status)

    def slow_card_in_a_job(self):
        self.begin(["tc qdisc replace dev eno1 root tbf rate 10mbit burst 32kb latency 50ms"])
        late, slow = self.verdict()
        self.assertIsNone(late, self.status)
        self.assertTrue(slow and all(self.victim in link for link in slow), self.status)

    def hung_rank(self):
        settings = {"HALAY_STALL_TIMEOUT": WINDOW_S + 3, "HALAY_FAILURE_DIR": "/dev/shm/records"}
        ranks = self.begin(**settings)
        self.plant(f"hangs {self.victim}")
        self.assertEqual(self.verdict(), (self.victim, []), self.status)
        for rank, process in enumerate(ranks):
            if rank != self.victim:
                self.assertEqual(self.finish(process).status, 1)
        for host in range(1, len(ranks) + 1):
            self.shell(host, f"cp /dev/shm/records/* {self.home}")
        account = self.shell(1, f"{HALAY} explain {self.home}")
        culprit = f"at fault: rank {self.victim} ({NAME}{self.victim + 1}), in its own code"
        self.assertEqual((account.count("at fault"), culprit in account), (1, True), account)
