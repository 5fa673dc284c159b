"""Both frameworks as real jobs. With FULL=1, the examples train on all of Fashion-MNIST."""

import os
import shutil
import tempfile
from pathlib import Path

from tests.hosts.lab import LAB, NAME, Cluster

from .data import DATA, FRAMEWORKS, HALAY, PROGRAMS, example, figures, shorten

FULL = os.environ.get("FULL") == "1"
RSH = f"{LAB}/netlab rsh"


class OneHost(Cluster):
    def setUp(self):
        self.home = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def job(self, ranks, command, *flags):
        return self.finish(self.spawn([HALAY, "run", "-np", str(ranks), *flags, *command]))

    def output(self, ranks, command):
        end = self.job(ranks, command)
        self.assertEqual(end.status, 0, end)
        self.assertIn(f"{ranks} of {ranks} identical bit for bit", end.stdout)
        return end.stdout

    def assert_same_losses(self, framework, data, steps, *layouts):
        """Each of `layouts` is a number of ranks, and the batch on each."""
        one, other = (
            self.output(ranks, example(framework, data, "--batch", batch, "--steps", steps))
            for ranks, batch in layouts
        )
        pairs = zip(figures(r"\d: loss #\n", one), figures(r"\d: loss #\n", other), strict=True)
        gaps = [abs(left - right) for left, right in pairs]
        print(f"\n{framework}, {layouts}: the losses differ by at most {max(gaps):.1e}", end=" ")
        self.assertEqual(len(gaps), steps)
        self.assertLess(max(gaps), 1e-5)

    def test_four_ranks_at_32_have_the_losses_of_one_at_128(self):
        for framework in FRAMEWORKS:
            with self.subTest(framework):
                self.assert_same_losses(framework, DATA, 50, (1, 128), (4, 32))

    def test_a_last_batch_with_fewer_images_than_ranks(self):
        data = shorten(self.home / "data", 26, 1)
        for framework in FRAMEWORKS:
            with self.subTest(framework):
                self.assert_same_losses(framework, data, 6, (1, 12), (3, 4))

    def test_a_resumed_run_ends_as_an_undisturbed_one(self):
        data = shorten(self.home / "data", 500, 200)
        for framework in FRAMEWORKS:
            with self.subTest(framework):
                saves = self.home / framework
                command = example(framework, data, "--checkpoint", saves)
                whole = self.output(2, command)
                for epoch in (2, 3):
                    shutil.rmtree(saves / f"epoch-{epoch}")
                resumed = self.output(2, command)
                for pattern in ("epoch #:", "loss #,", "accuracy #%"):
                    self.assertEqual(figures(pattern, resumed), figures(pattern, whole)[1:])

                for file in (saves / "epoch-3").iterdir():
                    os.truncate(file, 1000)
                end = self.job(2, command)
                self.assert_failed([end], f"{saves}/epoch-3: ", "move it away")
                self.assertNotIn("panicked", end.stderr)

    def test_an_elastic_job_loses_rank_0_and_learns_the_same(self):
        for framework in FRAMEWORKS:
            with self.subTest(framework):
                program = [PROGRAMS / "framework-ranks", framework]
                [expected] = figures("loss #", self.job(1, program).stdout)
                end = self.job(3, [*program, "12"], "--min-np", "2")
                self.assertEqual(end.status, 0, end)
                self.assertEqual(end.stdout.count("from step 10 on 2 ranks"), 2, end)
                for loss in figures("loss #", end.stdout):
                    self.assertAlmostEqual(loss, expected, places=5)
                self.assertEqual(end.stdout.count("loss "), 2, end)

    def test_a_panic_ends_the_job_with_that_ranks_message(self):
        for framework in FRAMEWORKS:
            with self.subTest(framework):
                end = self.job(3, [PROGRAMS / "framework-ranks", framework, "12"])
                self.assertEqual(end.status, 101, end)
                self.assertIn("[0] the loader has lost its disk\n", end.stderr)
                self.assertRegex(end.stderr.splitlines()[-1], r"rank 0 .*101")


class TwoHosts(Cluster):
    def assert_trains(self, *launcher):
        self.up(2)
        data = DATA if FULL else shorten(self.home / "data", 8000, 2000)
        epochs, least_accuracy = (3, 88) if FULL else (1, 72)
        for framework in FRAMEWORKS:
            with self.subTest(framework):
                sent = self.sent_bytes(2, "eno1")
                command = [*launcher, *example(framework, data, "--epochs", epochs)]
                # Both hosts would otherwise count all of this machine's cores as their own.
                job = self.start(1, command, RAYON_NUM_THREADS=1)
                stdout, stderr = job.communicate(timeout=900)
                self.assertEqual(job.returncode, 0, stderr)
                accuracy = figures("accuracy #%", stdout)[-1]
                print(f"\n{framework}: {accuracy}%", end=" ")
                self.assertGreaterEqual(accuracy, least_accuracy)
                self.assertIn("2 of 2 identical bit for bit", stdout)
                self.assertIn("2 ranks on 2 hosts", stderr)
                self.assertGreater(self.sent_bytes(2, "eno1") - sent, 20 << 20)

    def test_halay_run(self):
        hosts = ["-H", f"{NAME}1,{NAME}2", "--rsh", RSH]
        self.assert_trains(HALAY, "run", *hosts, "-x", "RAYON_NUM_THREADS")

    def test_mpirun(self):
        hosts = ["-H", f"{NAME}1,{NAME}2", "--mca", "plm_rsh_agent", RSH]
        flags = ["--allow-run-as-root", "--bind-to", "none", "-x", "RAYON_NUM_THREADS"]
        self.assert_trains("mpirun.openmpi", *hosts, *flags)
