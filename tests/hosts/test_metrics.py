"""`halay status --prometheus`, as Prometheus's own parser reads it."""

import json
import subprocess

from .job_trials import HALAY, STEPS
from .lab import LAB, NAME, TIMEOUT_S, Cluster

# Debian's interpreter has Prometheus's parser.
PARSE = """
import json, sys
from prometheus_client.parser import text_string_to_metric_families as parse
families = parse(sys.stdin.read())
print(json.dumps([[all.type, *one[:3]] for all in families for one in all.samples]))
"""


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
