"""Jobs that lose a host's network or fill a disk, over real ssh."""

import os
import re

from .sshd import SshCluster, node

MNIST = [os.environ["MNIST"], "--data", os.environ["MNIST_DATA"], "--epochs", "1000"]
THREE = f"-H {node(1)},{node(2)},{node(3)}"
SETTINGS = {"HALAY_PEER_TIMEOUT": 4, "HALAY_LOG": "warn"}
ALL_BUT_SSH = "iifname eno1 tcp dport != 22"


class Losses(SshCluster):
    def start_training(self, flags):
        self.up(3)
        self.serve(2)
        self.serve(3)
        job = self.launch(f"run {flags}", *MNIST, "--checkpoint", "saves", **SETTINGS)
        self.await_line(job, "training from step 0")
        self.wait_until(lambda: any(self.work.glob("saves/*.halay")))
        return job

    def await_line(self, job, pattern):
        while not (match := re.search(pattern, self.read_lines(job, 1)[0])):
            pass
        return match

    def test_rank_0s_host_drops_off_the_network_and_returns(self):
        hosts = f"-H {node(2)},{node(1)},{node(3)}"
        job = self.start_training(f"-np 3 --min-np 2 {hosts} --blacklist-cooldown-range 1 1")
        self.drop_input(2, "iifname eno1")
        resumed = self.await_line(job, r"training from step (\d+) on 2 ranks")
        self.shell(2, "nft delete table inet wall")
        grown = self.await_line(job, r"training from step (\d+) on 3 ranks")
        self.assertLess(int(resumed[1]), int(grown[1]))
        job.terminate()
        end = self.finish(job)
        self.assertEqual((end.status, end.stdout.count("stops, with step")), (0, 3), end)
        self.assertIn("group 2 has workers 1-2 as ranks 0-1", end.stderr)

    def test_a_host_that_only_the_launcher_reaches_is_put_out(self):
        hosts = f"-H {node(1)},{node(2)}:2,{node(3)}"
        job = self.start_training(f"-np 4 --min-np 2 {hosts} --blacklist-cooldown-range 600 600")
        self.drop_input(2, ALL_BUT_SSH)
        self.await_line(job, r"training from step \d+ on 2 ranks")
        self.wait_until(lambda: b"mnist" not in self.command_lines(2))
        job.terminate()
        end = self.finish(job)
        self.assertEqual(end.status, 0, end)
        self.assertIn(f"worker 1 ({node(2)}) is cut off from the other ranks", end.stderr)
        self.assertIn("group 2 has workers 0, 3 as ranks 0-1", end.stderr)

    def assert_ends_with(self, rule, cause):
        job = self.start_training(THREE)
        self.drop_input(2, rule)
        end = self.finish(job)
        own = [line for line in end.stderr.splitlines() if line.startswith("halay: ")]
        self.assertEqual((end.status, own), (1, end.stderr.splitlines()[-1:]), end)
        self.assertRegex(own[0], f"^halay: ({cause}):")

    def test_a_job_of_fixed_size_ends_with_the_host_that_went_silent(self):
        self.assert_ends_with("iifname eno1", rf"rank 1 \({node(2)}\) failed first|{node(2)}")

    def test_a_job_of_fixed_size_ends_with_the_rank_that_was_cut_off(self):
        self.assert_ends_with(ALL_BUT_SSH, rf"rank 1 \({node(2)}\) failed first")


class Disks(SshCluster):
    def test_a_full_disk_keeps_the_last_checkpoint(self):
        self.up(1)
        # There is room for one checkpoint, and the second run shows that it is intact.
        prepare = "mkdir saves; mount -t tmpfs -o size=2500k tmpfs saves"
        twice = ["sh", "-c", '"$@"; ls -A saves; "$@"', "sh", *MNIST, "--checkpoint", "saves"]
        end = self.halay("run -np 1", *twice, prepare=prepare)
        self.assert_failed([end], "No space left on device", "the earlier ones are kept")
        said = ["training from step 0 on 1 ranks", "checkpoint-000001.halay"]
        said.append("training from step 20 on 1 ranks")
        self.assertEqual(end.stdout.splitlines(), [f"[0] {line}" for line in said])
