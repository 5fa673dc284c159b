"""`halay bench links` among hosts whose rates are set."""

import json
import re
from xml.etree import ElementTree

from .lab import BENCH, NAME, Cluster

LINKS = [BENCH[0], "bench", "links", "--repeats", "3", "-w", "0"]
FOUR = [1, 2, 3, 4]


class Links(Cluster):
    def throttled_lab(self):
        """Rates so low that they, and not the machine's load, decide what is measured."""
        self.up(4)
        for host in FOUR:
            self.shell(
                host,
                """tc qdisc add dev eno1 root handle 1: htb default 1
                tc class add dev eno1 parent 1: classid 1:1 htb rate 50mbit burst 64kb quantum 60000
                tc class add dev eno1 parent 1: classid 1:2 htb rate 5mbit quantum 60000""",
            )
        to_second = "u32 match ip dst 10.77.0.2 flowid 1:2"
        self.shell(3, f"tc filter add dev eno1 parent 1: protocol ip {to_second}")

    def test_the_one_throttled_direction_is_named(self):
        self.throttled_lab()
        plot = self.home / "links.svg"
        ends = self.by_hand([*FOUR, 2], [*LINKS, "--plot", plot])
        self.assertEqual([end.status for end in ends], [1] * 5, ends)
        matrix, _, cards = ends[0].stdout.partition("# Each card alone")
        verdicts = re.findall(r"^# (ok|warning|PROBLEM) ", cards, re.MULTILINE)
        self.assertEqual(verdicts, ["ok", "PROBLEM", "PROBLEM", "ok"], cards)
        slow = rf"{NAME}3: eno1 has a slow link to eno1 of {NAME}2: [\d.]+ Mbit/s"
        self.assertRegex(cards, slow)
        self.assertRegex(ends[0].stderr, slow)
        self.assertIn("# Mbit/s", matrix)
        rows = [line.split() for line in matrix.splitlines() if not line.startswith("#")]
        self.assertEqual([row[0] for row in rows], [f"{NAME}{host}" for host in FOUR])
        self.assertIn("*", rows[2][2])
        texts = [text.strip() for text in ElementTree.parse(plot).getroot().itertext()]
        self.assertEqual(texts.count(f"{NAME}3"), 2)
        self.assertIn(rows[2][2].rstrip("*"), texts)

    def test_a_direction_below_the_floor_fails_the_run(self):
        self.throttled_lab()
        ends = self.by_hand(FOUR, [*LINKS, "--json", "--min-gbps", "0.01"])
        self.assertEqual([end.status for end in ends], [1] * 4, ends)
        self.assertIn(f"below --min-gbps 0.01: {NAME}3 to {NAME}2, at", ends[0].stderr)
        rows = [json.loads(line) for line in ends[0].stdout.splitlines()]
        rows, hosts = rows[:12], rows[12:]
        faults = [[card["faults"] for card in host["cards"]] for host in hosts]
        self.assertEqual(faults, [[[]], [["slow-link"]], [["slow-link"]], [[]]])
        self.assertEqual(len({(row["from"], row["to"]) for row in rows}), 12)
        slow = [(row["from"], row["to"]) for row in rows if row["slow"]]
        self.assertEqual(slow, [(f"{NAME}3", f"{NAME}2")])
        self.assertFalse(any(row["wrong"] for row in rows))

    def test_what_cannot_be_done_is_refused_first(self):
        self.up(2)
        for hosts, flags, why in (
            ([1, 1], [], "needs two hosts"),
            ([1, 2], ["--min-busbw", "1"], "see --min-gbps"),
            ([1, 2], ["--plot", "/no/such/map.svg"], "cannot write the file"),
        ):
            ends = self.by_hand(hosts, LINKS + flags)
            self.assertEqual([(end.status, end.stdout) for end in ends], [(2, "")] * 2, ends)
            self.assertEqual("".join(end.stderr for end in ends).count(why), 1, ends)
