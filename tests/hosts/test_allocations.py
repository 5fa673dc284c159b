"""`halay run` and `doctor` inside real Slurm allocations, whose nodes have no sshd."""

import json
import os
import signal
from pathlib import Path

from .lab import BENCH, LAB, NAME, Cluster

HALAY = os.environ["HALAY"]
SCRIPT = LAB.parents[1] / "examples/cluster/mnist.sbatch"
FORMED = f"4 ranks on 2 hosts ({NAME}1, {NAME}2)"
TRAINING = ["--data", os.environ["MNIST_DATA"], "--epochs", "1000"]
ALLOCATE = ["salloc", "--quiet", "--nodes=2"]


def read_until(stream, text):
    line = next((line for line in stream if text in line), None)
    assert line, f"the output ended without {text!r}"
    return line


class Allocations(Cluster):
    def setUp(self):
        self.up(2, script="slurm")

    def submit(self, *command, **settings):
        path = f"{Path(HALAY).parent}:{os.environ['PATH']}"
        configuration = f"/run/netlab/{NAME}/slurm/slurm.conf"
        command = ["env", "-C", self.home, *command]
        return self.start(1, command, SLURM_CONF=configuration, PATH=path, **settings)

    def lines(self, *command, **settings):
        end = self.finish(self.submit(*command, **settings))
        self.assertEqual((end.status, end.stderr), (0, ""), end)
        return sorted(end.stdout.splitlines())

    def agent(self, host):
        """The process that is the task of the step on `host`."""
        script = "pgrep --ns $$ --nslist net --exact halay --list-full"
        (line,) = [line for line in self.shell(host, script).splitlines() if " agent " in line]
        return int(line.split()[0])

    def test_ranks_get_their_nodes_gpus_and_the_jobs_variables(self):
        show = "echo $(hostname) $CUDA_VISIBLE_DEVICES $SLURM_CPUS_ON_NODE $SLURM_NTASKS $MY_TOKEN"
        run = [HALAY, "run", "sh", "-c", show + " ${SLURM_PROCID-none}"]
        expected = [f"[{rank}] {NAME}{1 + rank // 2} 0,1 4 4 t none" for rank in range(4)]
        for gpus in ("--gres=gpu:2", "--gpus=4", "--gpus-per-task=1"):
            with self.subTest(gpus):
                allocate = [*ALLOCATE, "--ntasks-per-node=2", "--cpus-per-task=2", gpus]
                self.assertEqual(self.lines(*allocate, *run, MY_TOKEN="t"), expected)

    def test_doctor_checks_every_node(self):
        lines = self.lines(*ALLOCATE, "--ntasks-per-node=2", HALAY, "doctor", "--json")
        findings = [json.loads(line) for line in lines]
        self.assertLessEqual({f"{NAME}1", f"{NAME}2"}, {found["host"] for found in findings})
        self.assertIn(("allreduce", "ok"), [(found["check"], found["level"]) for found in findings])

    def test_a_launcher_in_each_task_starts_one_job(self):
        step = ["srun", "--nodes=2", "--ntasks-per-node=1", "--mpi=pmi2", HALAY, "run"]
        end = self.finish(self.submit(*step, "-np", "4", "--untagged", *BENCH))
        self.assert_reduced([end], 4, FORMED)
        self.assertIn("srun's task 1 exits", end.stderr)
        apart = self.lines(*step, "-H", "localhost:1", "hostname")
        self.assertEqual(apart, [f"[0] {NAME}1", f"[0] {NAME}2"])

    def test_the_example_script_saves_on_a_signal_and_resumes(self):
        def signal_the_script():
            self.lines("scancel", "--batch", "--signal=USR1", "--name=mnist")

        # Where Slurm tracks processes by cgroup, this is all that a signal to a step reaches.
        def signal_one_agent():
            os.kill(self.agent(2), signal.SIGTERM)

        output, step = self.home / "output", "0"
        os.mkfifo(output)
        for stop in (signal_the_script, signal_one_agent):
            self.lines("sbatch", "--output", output, SCRIPT, *TRAINING)
            reader = self.spawn(["timeout", "120", "cat", output]).stdout
            self.assertIn(f"from step {step} on 4 ranks", read_until(reader, "training from"))
            stop()
            rest = reader.readlines()
            steps = [line.split()[-2] for line in rest if " stops, " in line]
            self.assertEqual((len(steps), len(set(steps))), (4, 1), rest)
            step = steps[0]

    def test_an_elastic_job_outlives_a_step_and_ends_with_its_allocation(self):
        run = [HALAY, "run", "-np", "4", "--min-np", "2", "--blacklist-cooldown-range", "1", "1"]
        job = self.submit(*ALLOCATE, "--ntasks-per-node=2", *run, "mnist", *TRAINING)
        self.assertIn("on 4 ranks", read_until(job.stdout, "training from"))
        os.kill(self.agent(2), signal.SIGKILL)
        read_until(job.stderr, f"{NAME}2 gets no new worker")
        read_until(job.stdout, "on 4 ranks")
        self.lines("scancel", "--partition=lab")
        self.assertNotEqual(self.finish(job).status, 0)
        for host in (1, 2):
            self.shell(host, "while pgrep --ns $$ --nslist net --exact mnist; do sleep 0.1; done")
