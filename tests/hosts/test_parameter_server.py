"""Jobs that TF_CONFIG describes, with a host for each task."""

import json
import os

from .lab import BENCH, NAME, SECRET, Cluster

HOSTS = {"chief": [1], "worker": [2, 3], "ps": [4, 5]}
CLUSTER = {job: [f"{NAME}{host}:2222" for host in hosts] for job, hosts in HOSTS.items()}
STEPS = [os.environ["HALAY"], "bench", "step", "--update", "parameter-server", "--json"]
STEPS += ["--count", "7", "--size", "300K", "--repeats", "2", "-n", "3"]


class TfConfig(Cluster):
    def start_task(self, host, command, **settings):
        [job] = [job for job, hosts in HOSTS.items() if host in hosts]
        config = {"cluster": CLUSTER, "task": {"type": job, "index": HOSTS[job].index(host)}}
        return self.start(host, command, TF_CONFIG=json.dumps(config), **settings)

    def start_in_order(self, hosts, command):
        """Each task is well into its start-up before the next exists."""
        tasks = {}
        for host in hosts:
            tasks[host] = self.start_task(host, command)
            if len(tasks) < len(hosts):
                threads = f"/proc/{tasks[host].pid}/task/*/comm"
                self.shell(host, f"until grep -qs halay-control {threads}; do sleep 0.02; done")
        return [self.finish(tasks[host]) for host in sorted(hosts)]

    def test_two_servers_and_three_workers_start_in_any_order_and_all_exit(self):
        self.up(5, "--nics", "2")
        for order, flags in [
            ([4, 5, 1, 2, 3], []),
            ([1, 2, 3, 4, 5], ["--mode", "asynchronous"]),
            ([3, 5, 2, 4, 1], ["--staleness", "1"]),
        ]:
            ends = self.start_in_order(order, [*STEPS, *flags])
            self.assertEqual([end.status for end in ends], [0] * 5, ends)
            row = json.loads(ends[0].stdout)
            found = [row[key] for key in ("workers", "servers", "transport", "wrong")]
            self.assertEqual(found, [3, 2, "tcp", 0])

    def test_training_goes_on_while_its_sockets_are_reset(self):
        self.up(5)
        command = [*STEPS[:-2], "-n", "40"]
        tasks = [self.start_task(host, command) for host in range(1, 6)]
        threads = f"/proc/{tasks[3].pid}/task/*/comm"
        serves = f"grep -qs halay-ps {threads}"
        resets = "ss -KtH state established >/dev/null"
        self.shell(
            4, f"until {serves}; do sleep 0.02; done; while {serves}; do {resets}; sleep 0.2; done"
        )
        ends = [self.finish(task) for task in tasks]
        self.assertEqual([end.status for end in ends], [0] * 5, ends)
        self.assertEqual(json.loads(ends[0].stdout)["wrong"], 0)
        self.assertIn("was reset; it has resumed", ends[0].stderr)

    def test_a_plain_world_has_every_task_but_the_evaluator(self):
        self.up(5)
        self.assert_reduced(self.start_in_order([5, 3, 1, 2, 4], BENCH), 5, "5 ranks on 5 hosts")
        config = {"cluster": CLUSTER, "task": {"type": "evaluator", "index": 0}}
        end = self.finish(self.start(1, BENCH, TF_CONFIG=json.dumps(config)))
        self.assertEqual([json.loads(row)["ranks"] for row in end.stdout.splitlines()], [1, 1], end)

    def test_hosts_with_homes_of_their_own_need_a_secret(self):
        self.up(5)

        def start(host, **settings):
            return self.start_task(host, BENCH, HOME=self.home / str(host), **settings)

        chief = start(1)
        self.assert_failed([self.finish(start(2))], "the same HALAY_SECRET")
        chief.kill()
        chief.wait()
        tasks = [start(host, HALAY_SECRET=SECRET) for host in range(1, 6)]
        self.assert_reduced([self.finish(task) for task in tasks], 5, "5 ranks on 5 hosts")
