"""Ranks that cannot have RDMA."""

from tests.verbs.lab import RANKS, Guests, after, bench

WORKING = {"HALAY_HCA": "mlx5_1"}
NO_LIBRARY = 'mount --bind /dev/null "$(realpath /usr/lib/*/libibverbs.so.1)"'
NO_DEVICE = "mount -t tmpfs none /sys/class/infiniband"
DOCKER = "--device=/dev/infiniband --cap-add=IPC_LOCK"


def locking(soft, hard, command):
    """Root may lock any amount, unless it loses the capability."""
    return [
        "prlimit",
        f"--memlock={soft}:{hard}",
        "setpriv",
        "--bounding-set",
        "-ipc_lock",
        *command,
    ]


class Fallback(Guests):
    def test_peers_agree_on_tcp_for_a_rank_with_no_library(self):
        lacking, said = after(NO_LIBRARY, bench()), ["rank 2 (node1) has no RDMA", "libibverbs"]
        ends = self.job(bench(), lacking, nodes=(0, 1, 1), HALAY_TRANSPORT="verbs,tcp", **WORKING)
        self.assert_reduced(ends, "verbs+tcp", *said)
        ends = self.job(bench(), lacking, nodes=(0, 1, 1), HALAY_TRANSPORT="shm,verbs", **WORKING)
        self.assert_failed(ends, *said)

    def test_peers_agree_on_tcp_for_a_rank_with_no_live_port(self):
        self.shell(1, "ip link set roce2 down", undo="ip link set roce2 up")
        self.addCleanup(self.await_address, 1, "mlx5_1", "0102")
        self.shell(1, "ip link set roce1 down", undo="ip link set roce1 up")
        said = ["rank 1 (node1) has no RDMA", "it is DOWN"]
        settings = {"HALAY_IFACE": "fabric", "HALAY_HCA": "*"}
        self.assert_reduced(self.job(bench(), **settings), "tcp", *said)
        self.assert_failed(self.job(bench(), **settings, HALAY_TRANSPORT="verbs"), *said)

    def test_roce_on_an_interface_that_the_filter_bars_is_not_used(self):
        self.assert_reduced(self.job(bench(), HALAY_IFACE="fabric"), "tcp", "barred by HALAY_IFACE")

    def test_hosts_with_no_device_make_no_noise(self):
        bare = after(f"{NO_DEVICE}; {NO_LIBRARY}", bench())
        self.assert_reduced(self.job(bare), "tcp")
        self.assert_failed(
            self.job(bare, HALAY_TRANSPORT="verbs"), "demands RDMA", "lists no device"
        )
        self.assert_reduced(self.job(bench(), after(NO_DEVICE, bench())), "tcp", "lists no device")

    def test_a_job_on_one_host_does_not_even_look(self):
        self.assert_reduced(self.job(after(NO_LIBRARY, bench()), nodes=(0, 0)), "shm")

    def test_an_active_port_that_cannot_be_used_gives_the_cause(self):
        nobody = ["setpriv", "--reuid", "65534", "--regid", "65534", "--clear-groups"]
        private = "mount -t tmpfs none /mnt; cp -a /dev/infiniband/* /mnt; chmod 600 /mnt/*"
        rationed = (
            "mount -t cgroup2 none /mnt; echo +rdma >/mnt/cgroup.subtree_control;"
            "mkdir -p /mnt/few;"
            "echo mlx5_1 hca_object=4 >/mnt/few/rdma.max; echo $$ >/mnt/few/cgroup.procs"
        )
        for script, user, said in [
            (NO_LIBRARY, [], ["libibverbs cannot be loaded", "rdma-core"]),
            ("mount -t tmpfs none /dev/infiniband", [], ["/dev/infiniband is missing", DOCKER]),
            (
                f"{private}; mount --bind /mnt /dev/infiniband",
                nobody,
                ["mlx5_1 will not open", DOCKER],
            ),
            (rationed, [], ["no queue pair can be made", DOCKER]),
        ]:
            with self.subTest(said[0]):
                ends = self.job(after(script, [*user, *bench()]), **WORKING)
                self.assert_reduced(ends, "tcp", "rank 0 (node0), like rank 1, has no RDMA", *said)

    def test_64_kib_of_locked_memory_is_too_little(self):
        said = [
            "(node0)",
            "limited to 64 KiB",
            "needs at least 576 KiB",
            "--ulimit memlock",
            "LimitMEMLOCK",
            "slurmd",
        ]
        self.assert_reduced(self.job(locking(65536, 65536, bench()), **WORKING), "tcp", *said)

    def test_a_low_soft_limit_is_raised(self):
        self.assert_reduced(self.job(locking(65536, "unlimited", bench()), **WORKING), "verbs")

    def test_buffers_shrink_to_fit_the_limit_at_either_end(self):
        for limit, said in [(8 << 20, "limited to 8192 KiB"), (1 << 20, "its rings have 32 KiB")]:
            ends = self.job(bench("8,4M,9M"), locking(limit, limit, bench("8,4M,9M")), **WORKING)
            self.assert_reduced(ends, "verbs", "rank 1 (node1) will copy", said, "--ulimit memlock")

    def test_a_buffer_beyond_the_limit_is_ordinary_memory(self):
        command = [RANKS, "alloc"]
        ends = self.job(command, locking(8 << 20, 8 << 20, command), **WORKING)
        self.assertEqual(
            [end.stdout for end in ends],
            [f"registered: {said}\nover verbs\n" for said in ("true", "false")],
        )
        self.assertIn("will copy some of its buffers", ends[1].stderr)
