"""`halay status` and `halay explain` name a planted cause, and name nothing in a healthy job.

Each test is one seeded trial. `TRIALS=20 python3 -m tests.hosts diagnosis` makes it twenty.
"""

import json
import os
import random
import subprocess
import time
from pathlib import Path

from .lab import LAB, NAME, TIMEOUT_S, Cluster

HALAY = os.environ["HALAY"]
STEPS = Path(HALAY).with_name("steps")
# What `halay status` says covers the last 5 s, and its rates up to a second more.
WINDOW_S = 6.5
# Debian's interpreter has Prometheus's parser.
PARSE = """
import json, sys
from prometheus_client.parser import text_string_to_metric_families as parse
families = parse(sys.stdin.read())
print(json.dumps([[all.type, *one[:3]] for all in families for one in all.samples]))
"""


def trials(test):
    def each(self):
        for seed in range(int(os.environ.get("TRIALS", "1"))):
            with self.subTest(seed=seed):
                try:
                    test(self, random.Random(f"{test.__name__} {seed}"))
                finally:
                    self.doCleanups()

    return each


class Diagnosis(Cluster):
    def begin(self, chance, before=(), **settings):
        """Starts three or four hosts' ranks, and returns them once they take steps."""
        hosts = list(range(1, chance.choice([4, 5])))
        self.up(len(hosts), "--rate", "100mbit")
        self.victim, self.other = chance.sample(range(len(hosts)), 2)
        for script in before:
            self.shell(hosts[self.victim], script)
        command = [STEPS, chance.choice(["ordered", "named"]), self.home / "fault"]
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

    @trials
    def test_a_healthy_job(self, chance):
        self.begin(chance)
        self.assertEqual(self.verdict(), (None, []), self.status)

    @trials
    def test_a_late_rank_that_changes(self, chance):
        self.begin(chance)
        for rank in (self.victim, self.other):
            self.plant(f"late {rank}")
            self.assertEqual(self.verdict(), (rank, []), self.status)

    @trials
    def test_a_slow_card(self, chance):
        self.begin(
            chance, ["tc qdisc replace dev eno1 root tbf rate 10mbit burst 32kb latency 50ms"]
        )
        late, slow = self.verdict()
        self.assertIsNone(late, self.status)
        self.assertTrue(slow and all(self.victim in link for link in slow), self.status)

    @trials
    def test_a_hung_rank(self, chance):
        settings = {"HALAY_STALL_TIMEOUT": WINDOW_S + 3, "HALAY_FAILURE_DIR": "/dev/shm/records"}
        ranks = self.begin(chance, **settings)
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


class Metrics(Cluster):
    def samples(self, *command):
        """The type, name, labels and value of each."""
        text = self.finish(self.spawn(command)).stdout
        parser = ["/usr/bin/python3", "-c", PARSE]
        return json.loads(subprocess.check_output(parser, input=text, text=True, timeout=TIMEOUT_S))

    def test_root_sees_another_users_job_in_other_namespaces_and_a_third_user_does_not(self):
        self.up(2)
        self.home.chmod(0o755)
        program, command = self.home / 'tr"ain\\\n', self.home / "halay"
        subprocess.run(["install", STEPS, program], check=True)
        subprocess.run(["install", HALAY, command], check=True)
        owner, stranger = (["setpriv", f"--reuid={uid}"] for uid in (65534, 65533))
        ranks = [self.start_rank(rank, [1, 2], [*owner, program, "named", ""]) for rank in (0, 1)]
        self.assertEqual([rank.stdout.readline() for rank in ranks], ["started\n"] * 2)

        samples = self.samples(command, "status", "--prometheus")
        [job] = [labels for _, _, labels, _ in samples if labels.get("program") == str(program)]
        self.assertEqual(job["uid"], "65534")
        own = [sample for sample in samples if sample[2]["halay_job"] == job["halay_job"]]
        calls = [
            (kind, at["rank"], n >= 1) for kind, name, at, n in own if name == "halay_calls_total"
        ]
        self.assertEqual(calls, [("counter", "0", True), ("counter", "1", True)])

        for user, expected in [(owner, {"0"}), (stranger, set())]:
            on_host = [LAB / "netlab", "exec", "--name", NAME, "1"]
            samples = self.samples(*on_host, *user, command, "status", "--prometheus")
            self.assertEqual({at["rank"] for _, _, at, _ in samples if "rank" in at}, expected)
