"""One unchanged program on two hosts, under each real launcher."""

import json
import os
import signal
import struct
import subprocess
from pathlib import Path

from .lab import BENCH, LAB, NAME, Cluster, after

PEERS = Path(os.environ["PEERS"])
PROGRAMS = Path(os.environ["HALAY"]).parent
FORMED = f"4 ranks on 2 hosts ({NAME}1, {NAME}2), over shm+tcp through eno1"


def open_mpi(launcher, hosts=f"{NAME}1:2,{NAME}2:2"):
    flags = ["--allow-run-as-root", "--bind-to", "none", "-np", "4", "-H", hosts]
    return [launcher, *flags, "--mca", "plm_rsh_agent", f"{LAB}/netlab rsh"]


def torchrun(peer, *flags):
    return [
        PEERS / peer / "bin/torchrun",
        "--nnodes=2",
        "--nproc-per-node=2",
        *flags,
        "--no-python",
    ]


class Launched(Cluster):
    def assert_status_and_stop(self, start):
        """`halay status` finds the job that `start` launches, and one rank's SIGUSR1 stops all."""
        data = ["--data", os.environ["MNIST_DATA"], "--checkpoint", self.home / "saved"]
        job = start(os.environ["MNIST"], *data, "--epochs", "1000")
        self.assertIn("training from step 0 on 4 ranks", job.stdout.readline())
        status = json.loads(self.shell(2, f"{os.environ['HALAY']} status --json"))
        self.assertEqual([rank["rank"] for rank in status["ranks"] if rank["pid"]], [0, 1, 2, 3])
        os.kill(status["ranks"][3]["pid"], signal.SIGUSR1)
        end = self.finish(job)
        steps = [line.split()[-2] for line in end.stdout.splitlines() if " stops, " in line]
        self.assertEqual((end.status, len(steps), len(set(steps))), (0, 4, 1), end)


class Launchers(Launched):
    def launch(self, command, **settings):
        return [self.finish(self.start(1, command, **settings))]

    def test_open_mpi(self):
        self.up(2)
        for launcher in ("mpirun.openmpi", PEERS / "openmpi5/bin/mpirun"):
            with self.subTest(launcher):
                self.assert_reduced(self.launch([*open_mpi(launcher), *BENCH]), 4, FORMED)

    def test_status_and_a_stop_request_under_open_mpi(self):
        self.up(2)
        launcher = open_mpi("mpirun.openmpi")
        self.assert_status_and_stop(lambda *command: self.start(1, [*launcher, *command]))

    def test_open_mpi_with_no_pmix_library(self):
        self.up(2)
        # This one is found first and cannot be loaded. Open MPI 5 finds its own by its run path.
        (self.home / "libpmix.so.2").touch()
        program = ["env", f"LD_LIBRARY_PATH={self.home}:{PEERS}/openmpi5/lib", *BENCH]
        ends = self.launch([*open_mpi(PEERS / "openmpi5/bin/mpirun"), *program])
        self.assert_reduced(ends, 4, FORMED)

    def test_a_job_on_one_host_ignores_the_filters(self):
        self.up(1)
        command = [*open_mpi("mpirun.openmpi", f"{NAME}1:4"), *BENCH]
        ends = self.launch(command, NCCL_SOCKET_IFNAME="absent")
        self.assert_reduced(ends, 4, f"4 ranks on {NAME}1, over shm\n")

    def hydra(self, peer):
        ssh = self.home / "ssh"
        ssh.write_text(f'#!/bin/sh\nexec {LAB}/netlab rsh "$@"\n')
        ssh.chmod(0o755)
        prefix = "-bootstrap" if peer == "impi" else "-launcher"
        flags = [prefix, "ssh", f"{prefix}-exec", ssh, "-hosts", f"{NAME}1,{NAME}2"]
        path = f"PATH={PEERS / peer / 'bin'}:{os.environ['PATH']}"
        return ["env", path, "mpiexec", *flags, "-ppn", "2", "-np", "4"]

    def test_hydra(self):
        self.up(2)
        for peer in ("mpich5", "impi"):
            with self.subTest(peer):
                self.assert_reduced(self.launch([*self.hydra(peer), *BENCH]), 4, FORMED)

    def test_a_program_whose_own_mpi_is_running(self):
        self.up(2)
        source, library = Path(__file__).with_name("own_mpi.c"), self.home / "own_mpi.so"

        def gcc(peer):
            paths = [f"-I{peer}/include", f"-L{peer}/lib", f"-Wl,-rpath,{peer}/lib"]
            return ["gcc", source, *paths, "-lmpi"]

        for compiler, launcher in (
            (["mpicc.openmpi", source], open_mpi("mpirun.openmpi")),
            (gcc(PEERS / "openmpi5"), open_mpi(PEERS / "openmpi5/bin/mpirun")),
            (gcc(PEERS / "mpich5"), self.hydra("mpich5")),
        ):
            with self.subTest(compiler):
                subprocess.run([*compiler, "-shared", "-fPIC", "-o", library], check=True)
                ends = self.launch([*launcher, "env", f"LD_PRELOAD={library}", *BENCH])
                self.assert_reduced(ends, 4, FORMED)
                self.assertIn("MPI still has 4 ranks", ends[0].stdout)

    def test_init_again_after_shutdown(self):
        self.up(2)
        for launcher in (open_mpi("mpirun.openmpi"), self.hydra("mpich5")):
            with self.subTest(launcher):
                [end] = self.launch([*launcher, PROGRAMS / "init-again"])
                self.assertEqual((end.status, end.stdout), (0, "4\n8\n12\n"), end)
                self.assertEqual(end.stderr.count(FORMED), 3)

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
        hold = "import socket; s = socket.create_server(('', 23456)); print(flush=True); s.accept()"
        self.start(1, ["python3", "-c", hold]).stdout.readline()
        old_master = {"MASTER_ADDR": "localhost", "HOSTNAME": "job-master-0"}
        old_master["KUBERNETES_SERVICE_HOST"] = "10.77.0.1"
        for master, everyone in (({}, {}), (old_master, {}), ({}, {"PMI_RANK": 0, "PMI_SIZE": 1})):
            own = [job | everyone | (master if rank == 0 else {}) for rank in range(4)]
            ranks = [self.start(1 + rank // 2, BENCH, RANK=rank, **own[rank]) for rank in range(4)]
            self.assert_reduced([self.finish(rank) for rank in ranks], 4, FORMED)

    def test_torchrun_restarts_with_two_agents(self):
        self.up(2)
        # Only the agent whose worker fails counts the restart. Rank 0 then comes last, so the
        # others find its old ticket. A host with another key is turned away.
        script = f"""cd {self.home}
            if [ -e failed$GROUP_RANK ]; then
                [ $RANK != 0 ] || sleep 1
                if [ $RANK = 3 ]; then HOME=$PWD/stranger "$@" 2>refused || true; fi
                exec "$@"
            fi
            "$@" >/dev/null 2>&1
            touch failed0 failed1
            [ $RANK != 3 ] && exec sleep 600"""
        flags = ["--max-restarts=1", "--rdzv-backend=c10d", f"--rdzv-endpoint={NAME}1:29400"]

        def start(host):
            own = [f"--local-addr={NAME}{host}", f"--rdzv-conf=is_host={int(host == 1)}"]
            command = [*torchrun("pytorch", *flags, *own), "sh", "-ec", script, "sh", *BENCH]
            return self.start(host, command, HALAY_START_TIMEOUT=30)

        self.assert_reduced([self.finish(agent) for agent in [start(1), start(2)]], 4, FORMED)
        self.assertIn("copy ~/.halay/key", (self.home / "refused").read_text())

    def test_two_jobs_at_once(self):
        self.up(2)
        jobs = [self.start(1, [*open_mpi("mpirun.openmpi"), *BENCH]) for _ in range(2)]
        for job in jobs:
            self.assert_reduced([self.finish(job)], 4, FORMED)


class AsHorovodUsersTypeIt(Cluster):
    LINE = (
        "mpirun --allow-run-as-root -np 2 -H node1:1,node2:1 -bind-to none -map-by slot "
        '-mca plm_rsh_args "-p 31028" -x NCCL_DEBUG=INFO -x LD_LIBRARY_PATH -x PATH '
        "-mca pml ob1 -mca btl ^openib -mca btl_tcp_if_include eno1"
    )

    def serve_ssh(self):
        """Starts sshd on node2, and returns the configuration that a client needs."""
        key, server, client = (self.home / name for name in ("key", "sshd_config", "ssh_config"))
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        server.write_text(
            f"Port 31028\nHostKey {key}\nAuthorizedKeysFile {key}.pub\n"
            "StrictModes no\nPidFile none\nPasswordAuthentication no\n"
        )
        known = self.home / "known_hosts"
        known.write_text(f"[node2]:31028 {key.with_suffix('.pub').read_text()}")
        client.write_text(f"IdentityFile {key}\nUserKnownHostsFile {known}\n")
        prepare = "hostname node2; mount -t tmpfs tmpfs /run; mkdir /run/sshd"
        sshd = self.start(2, after(prepare, ["/usr/sbin/sshd", "-D", "-e", "-f", server]))
        self.assertIn("Server listening", sshd.stderr.readline())
        return client

    def write_images(self, count):
        for part in ("train", "t10k"):
            pixels = bytes(at % 251 for at in range(count * 28 * 28))
            images = struct.pack(">4I", 0x803, count, 28, 28) + pixels
            labels = struct.pack(">2I", 0x801, count) + bytes(at % 10 for at in range(count))
            (self.home / f"{part}-images-idx3-ubyte").write_bytes(images)
            (self.home / f"{part}-labels-idx1-ubyte").write_bytes(labels)

    def test_mnist_over_real_ssh_with_decoy_interfaces(self):
        self.up(2, "--decoys", "--nics", "2")
        self.shell(1, r"printf '10.77.0.1 node1\n10.77.0.2 node2\n' >> /etc/hosts")
        self.write_images(512)
        prepare = f"hostname node1; mount --bind {self.serve_ssh()} /etc/ssh/ssh_config"
        line = f"{self.LINE} {PROGRAMS}/mnist --data {self.home}"
        end = self.finish(self.start(1, after(prepare, ["sh", "-c", line])))
        self.assertEqual(end.status, 0, end)
        self.assertIn("2 ranks on 2 hosts (node1, node2), over tcp through eno1\n", end.stderr)
        self.assertIn("2 of 2 identical bit for bit", end.stdout)
        gradient_bytes = 4 * 784 * 256
        self.assertGreater(self.sent_bytes(2, "eno1"), 10 * gradient_bytes)
        self.assertLess(self.sent_bytes(2, "eno2"), gradient_bytes / 10)


class Slurm(Launched):
    def setUp(self):
        self.up(2, script="slurm")

    def submit(self, *command):
        return self.start(1, command, SLURM_CONF=f"/run/netlab/{NAME}/slurm/slurm.conf")

    def test_srun_with_each_kind_of_pmi(self):
        for kind in ("none", "pmi2", "pmix"):
            with self.subTest(kind):
                step = self.submit("srun", "-N2", "-n4", f"--mpi={kind}", *BENCH)
                self.assert_reduced([self.finish(step)], 4, FORMED)

    def test_srun_with_a_channel_that_is_out_of_reach(self):
        for library in ("libpmix.so.2", "libmpi.so.40"):
            (self.home / library).touch()
        # Slurm's plug-in cray_shasta gives PMI's rank and size, and no PMI_FD.
        for kind, script in (
            ("none", "export PMI_RANK=$SLURM_PROCID PMI_SIZE=4"),
            ("pmix", f"export LD_LIBRARY_PATH={self.home}"),
        ):
            with self.subTest(kind):
                step = self.submit("srun", "-N2", "-n4", f"--mpi={kind}", *after(script, BENCH))
                self.assert_reduced([self.finish(step)], 4, FORMED)

    def test_status_and_a_stop_request_under_srun(self):
        self.assert_status_and_stop(lambda *command: self.submit("srun", "-N2", "-n4", *command))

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
