"""Seeded trials: each builds a lab, plants one cause or none, and asks the tools to name it.

As root, from the top of the repository:

    HALAY=target/release/halay python3 -m tests.hosts.campaign --trials 20 --seed 1

That runs 20 trials with a cause, taking the causes in turn, and 20 healthy ones. A trial that fails
prints the command that repeats it. A new cause needs a method in `Trial` and its name in `CAUSES`.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import unittest
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .lab import LAB, NAME, Cluster

HALAY = Path(os.environ["HALAY"]).resolve()
CAUSES = ["dead_card", "card_at_10_percent", "card_at_60_percent", "smaller_mtu"]
# The matrix of hosts has no part in the verdicts, so it is measured briefly.
COMMANDS = ["doctor", "bench links --repeats 1 -w 0"]
# When a trial fails, beside the findings that are not ok.
SHOWN = ["cards", "rates"]


class Trial(Cluster):
    def play(self, cause, seed):
        self.random = random.Random(seed)
        getattr(self, cause)()

    def healthy(self):
        self.build()
        self.expect()

    def dead_card(self):
        self.build()
        # A port that is down takes the card's carrier with it, and one off its bridge does not.
        self.on_switch(f"ip link set {self.port} {self.random.choice(['nomaster', 'down'])}")
        self.expect("problem", "is dead")

    def card_at_10_percent(self):
        self.slow_card(10)

    def card_at_60_percent(self):
        self.slow_card(60)

    def smaller_mtu(self):
        self.build()
        mtu = {1500: 1400, 9000: 1500}[self.mtu]
        self.shell(self.victim, f"ip link set {self.card} mtu {mtu}")
        self.expect("warning", f"has MTU {mtu}, where {self.mtu} is usual")

    def slow_card(self, percent):
        self.build()
        shaper = f"root tbf rate {self.mbits * percent // 100}mbit burst 256kb latency 50ms"
        ways = self.random.choice([["sends"], ["receives"], ["sends", "receives"]])
        if "sends" in ways:
            self.shell(self.victim, f"tc qdisc replace dev {self.card} {shaper}")
        if "receives" in ways:
            self.on_switch(f"tc qdisc replace dev {self.port} {shaper}")
        self.expect("problem", *(f"is slow: it {way} " for way in ways))

    def build(self):
        """A healthy lab with two cards on each host, and the card that a cause will strike."""
        self.hosts = self.random.choice([3, 4])
        self.mbits = self.random.choice([50, 100])
        self.mtu = self.random.choice([1500, 9000])
        decoys = self.random.choice([[], ["--decoys"]])
        self.up(self.hosts, *f"--nics 2 --rate {self.mbits}mbit --mtu {self.mtu}".split(), *decoys)
        self.victim = self.random.randint(1, self.hosts)
        self.card, suffix = self.random.choice([("eno1", ""), ("eno2", "-1")])
        self.port = f"port{self.victim}{suffix}"

    def expect(self, level=None, *faults):
        """Each command says `faults` of the victim's card and nothing else, of it or of others."""
        names = [f"{NAME}{host}" for host in range(1, self.hosts + 1)]
        where = ["--json", "-H", ",".join(names), "--rsh", f"{LAB}/netlab rsh"]
        for command in COMMANDS:
            end = self.finish(self.start(1, [HALAY, *command.split(), *where]))
            rows = [json.loads(line) for line in end.stdout.splitlines()]
            end.stdout = [row for row in rows if row.get("fix") or row.get("check") in SHOWN]
            self.assertEqual(end.status, int(level == "problem"), end)
            judged = sorted(row["host"] for row in rows if row.get("check") == "cards")
            self.assertEqual(judged, names, end)
            named = [row for row in rows if row.get("level", "ok") != "ok"]
            expected = [(names[self.victim - 1], "cards", level)] if level else []
            self.assertEqual([(r["host"], r["check"], r["level"]) for r in named], expected, end)
            said = [part for row in named for part in row["what"].split("; ")]
            self.assertEqual(len(said), len(faults), end)
            for part, fault in zip(said, faults, strict=True):
                self.assertTrue(part.startswith(f"{self.card} {fault}"), end)


def play_here(cause, seed):
    class One(Trial):
        def runTest(self):
            self.play(cause, seed)

    return unittest.TextTestRunner().run(One()).wasSuccessful()


def play_apart(trial):
    """In a process of its own, which gives the lab a name of its own."""
    words = ["-m", "tests.hosts.campaign", "--only", trial[0], "--seed", str(trial[1])]
    run = subprocess.run([sys.executable, *words], capture_output=True, text=True)
    outcome = f"FAILED: python3 {' '.join(words)}\n{run.stderr}" if run.returncode else "right"
    print(f"{trial[0]}, seed {trial[1]}: {outcome}", flush=True)
    return run.returncode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--trials", type=int, default=20, help="with a cause, and as many without")
    parser.add_argument("--seed", type=int, default=1, help="the first trial's; the rest count up")
    parser.add_argument("--at-once", type=int, default=4, help="labs to run at the same time")
    parser.add_argument("--only", choices=[*CAUSES, "healthy"], help="run just one such trial")
    options = parser.parse_args()
    if options.only:
        return play_here(options.only, options.seed)
    causes = [CAUSES[number % len(CAUSES)] for number in range(options.trials)]
    causes += ["healthy"] * options.trials
    trials = [(cause, options.seed + number) for number, cause in enumerate(causes)]
    with ThreadPoolExecutor(options.at_once) as pool:
        outcomes = list(pool.map(play_apart, trials))
    right = Counter(cause for cause, is_right in zip(causes, outcomes, strict=True) if is_right)
    for cause, count in Counter(causes).items():
        print(f"{cause}: {right[cause]} of {count}")
    return all(outcomes)


if __name__ == "__main__":
    sys.exit(not main())
