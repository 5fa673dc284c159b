"""Causes that `halay doctor` and `halay bench links` must name."""

import json
import os
from pathlib import Path

from .lab import LAB, NAME, Cluster

HALAY = Path(os.environ["HALAY"]).resolve()
# The matrix of hosts has no part in the verdicts, so it is measured briefly.
COMMANDS = ["doctor", "bench links --repeats 1 -w 0"]
# When a trial fails, beside the findings that are not ok.
SHOWN = ["cards", "rates"]


class CardTrial(Cluster):
    def healthy_cards(self):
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
