"""One unchanged program on two hosts, under each real launcher."""

import os
from pathlib import Path

from .lab import BENCH, LAB, NAME, Cluster

PEERS = Path(os.environ["PEERS"])
FORMED = f"4 ranks on 2 hosts ({NAME}1, {NAME}2), over shm+tcp through eno1"


def open_mpi(launcher, hosts=f"{NAME}1:2,{NAME}2:2"):
    flags = ["--allow-run-as-root", "--bind-to", "none", "-np", "4", "-H", hosts]
    return [launcher, *flags, "--mca", "plm_rsh_agent", f"{LAB}/netlab rsh"]


def torchrun(peer, *flags):
    return [PEERS / peer / "bin/torchrun", "--nnodes=2", "--nproc-per-node=2", *flags, "--no-python"]


class Launchers(Cluster):
    def launch(self, command, **settings):
        return [self.finish(self.start(1, command, **settings))]

    def test_open_mpi(self):
        self.up(2)
        for launcher in ("mpirun.openmpi", PEERS / "openmpi5/bin/mpirun"):
            with self.subTest(launcher):
                self.assert_reduced(self.launch([*open_mpi(launcher), *BENCH]), 4, FORMED)

    def test_the_flags_that_horovod_users_give_open_mpi(self):
        self.up(2, "--decoys")
        flags = "-map-by slot -x NCCL_DEBUG=INFO -x PATH -mca pml ob1 -mca btl ^openib "
        flags += "-mca btl_tcp_if_include eno1 -mca oob_tcp_if_include eno1"
        ends = self.launch([*open_mpi("mpirun.openmpi"), *flags.split(), *BENCH])
        self.assert_reduced(ends, 4, FORMED)

    def test_open_mpi_with_no_pmix_library(self):
        self.up(2)
        # This one is found first and lacks every symbol. Open MPI 5 finds its own by its run path.
        decoy = self.home / "libpmix.so.2"
        self.shell(1, f"gcc -shared -x c /dev/null -o {decoy}")
        (self.home / "libmpi.so.40").symlink_to(PEERS / "openmpi5/lib/libmpi.so.40")
        program = ["env", f"LD_LIBRARY_PATH={self.home}", *BENCH]
        ends = self.launch([*open_mpi(PEERS / "openmpi5/bin/mpirun"), *program])
        self.assert_reduced(ends, 4, FORMED)

    def test_a_job_on_one_host_ignores_the_filters(self):
        self.up(1)
        command = [*open_mpi("mpirun.openmpi", f"{NAME}1:4"), *BENCH]
        ends = self.launch(command, NCCL_SOCKET_IFNAME="absent")
        self.assert_reduced(ends, 4, f"4 ranks on {NAME}1, over shm\n")

    def test_hydra(self):
        self.up(2)
        ssh = self.home / "ssh"
        ssh.write_text(f'#!/bin/sh\nexec {LAB}/netlab rsh "$@"\n')
        ssh.chmod(0o755)
        for peer, prefix in (("mpich5", "-launcher"), ("impi", "-bootstrap")):
            flags = [prefix, "ssh", f"{prefix}-exec", ssh, "-hosts", f"{NAME}1,{NAME}2"]
            command = [PEERS / peer / "bin/mpiexec", *flags, "-ppn", "2", "-np", "4", *BENCH]
            path = f"{PEERS / peer / 'bin'}:{os.environ['PATH']}"
            with self.subTest(peer):
                self.assert_reduced(self.launch(command, PATH=path), 4, FORMED)

    def test_torchrun_old_and_new(self):
        self.up(2)
        static = ["--master-addr", f"{NAME}1"]
        for peer in ("horovod", "pytorch"):
            with self.subTest(peer):
                agents = [
                    self.start(node + 1, [*torchrun(peer, *static, f"--node-rank={node}"), *BENCH])
                    for node in (0, 1)
                ]
                self.assert_reduced([self.finish(agent) for agent in agents], 4, FORMED)

    def test_the_variables_of_a_pytorch_job(self):
        self.up(2)
        job = {"WORLD_SIZE": 4, "MASTER_ADDR": f"{NAME}1", "MASTER_PORT": 23456}
        ranks = [self.start(1 + rank // 2, BENCH, RANK=rank, **job) for rank in range(4)]
        self.assert_reduced([self.finish(rank) for rank in ranks], 4, FORMED)

    def test_two_jobs_at_once(self):
        self.up(2)
        jobs = [self.start(1, [*open_mpi("mpirun.openmpi"), *BENCH]) for _ in range(2)]
        for job in jobs:
            self.assert_reduced([self.finish(job)], 4, FORMED)


class Slurm(Cluster):
    def setUp(self):
        self.up(2, script="slurm")

    def submit(self, *command):
        return self.start(1, command, SLURM_CONF=f"/run/netlab/{NAME}/slurm/slurm.conf")

    def test_srun_with_each_kind_of_pmi(self):
        for kind in ("none", "pmi2", "pmix"):
            with self.subTest(kind):
                step = self.submit("srun", "-N2", "-n4", f"--mpi={kind}", *BENCH)
                self.assert_reduced([self.finish(step)], 4, FORMED)

    def test_two_plain_steps_at_once(self):
        command = ["srun", "-N2", "--ntasks-per-node=2", "--mpi=none", *BENCH]
        for step in [self.submit(*command) for _ in range(2)]:
            self.assert_reduced([self.finish(step)], 4, FORMED)

    def test_torchrun_inside_srun(self):
        agent = " ".join(map(str, torchrun("pytorch", "--master-addr", f"{NAME}1", "$node")))
        script = f'node=--node-rank=$SLURM_PROCID; exec {agent} "$@"'
        step = self.submit("srun", "-N2", "-n2", "sh", "-c", script, "sh", *BENCH)
        self.assert_reduced([self.finish(step)], 4, FORMED)

    def test_a_batch_script_is_one_process(self):
        output = self.home / "output"
        flags = ["--wait", "-N2", "-n4", "-o", output, "--wrap", " ".join(BENCH)]
        self.assertEqual(self.finish(self.submit("sbatch", *flags)).status, 0)
        self.assertEqual(output.read_text().count('"ranks":1,'), 2)
