"""Which ports and addresses a job takes, and what the commands say about them."""

from tests.verbs.lab import HALAY, PACKET_BYTES, PROGRAMS, Guests, after, bench

LINKS = [HALAY, "bench", "links", "--repeats", "1", "--repeat-ms", "20", "-w", "0", "--json"]


class Choice(Guests):
    def test_with_no_settings_the_one_port_that_works_is_used(self):
        before = self.sent_packets("mlx5_1")
        ends = self.job(bench())
        self.assert_reduced(ends, "verbs")
        self.assertIn("over verbs through mlx5_1:1;", ends[0].stderr)
        self.assertGreater((self.sent_packets("mlx5_1") - before) * PACKET_BYTES, 1 << 20)

    def test_nccl_that_cannot_start_is_advised_the_port_that_was_proven(self):
        link = f'ln -s {PROGRAMS}/libcuda_double.so "/mnt/$name"'
        names = "libcuda.so libcuda.so.1 libnccl.so.2"
        double = f"mount -t tmpfs none /mnt; for name in {names}; do {link}; done"
        command = after(double, [f"{PROGRAMS}/gpu-check", "fusion"])
        settings = {"LD_LIBRARY_PATH": "/mnt", "HALAY_NCCL_LIB": "/mnt", "HALAY_START_TIMEOUT": 20}
        # The double of NCCL cannot span two guests.
        for end in self.job(command, **settings):
            self.assertIn(" NCCL_IB_HCA==mlx5_1:1, ", end.stderr)

    def test_two_working_ports_share_the_load(self):
        for node in (0, 1):
            # Two cards in one subnet need this, or ARP gives one's address to the other.
            rule = f"from 10.77.{node}.1 table 7"
            route = f"ip route add 10.77.0.0/16 dev roce0 table 7; ip rule add {rule}"
            undo = f"ip link set roce0 down; ip rule del {rule}"
            self.shell(node, f"ip link set roce0 up; {route}", undo=undo)
            self.await_address(node, "mlx5_0", f"0{node}01")
        before = [self.sent_packets(device) for device in ("mlx5_0", "mlx5_1")]
        self.assert_reduced(self.job(bench("4M"), NCCL_IB_HCA="^=mlx5_10"), "verbs")
        for device, earlier in zip(("mlx5_0", "mlx5_1"), before, strict=True):
            self.assertGreater((self.sent_packets(device) - earlier) * PACKET_BYTES, 1 << 20)

    def test_the_peers_settings_are_obeyed(self):
        self.assert_reduced(self.job(bench(), NCCL_IB_DISABLE=1), "tcp")
        copied = {"OMPI_MCA_btl": "^openib", "OMPI_MCA_btl_openib_if_exclude": "mlx5_10"}
        self.assert_reduced(self.job(bench(), **copied), "verbs")
        in_a_file = after(
            "mount -t tmpfs none /mnt; echo NCCL_IB_HCA=mlx4 >/mnt/.nccl.conf", bench()
        )
        self.assert_reduced(self.job(in_a_file, HOME="/mnt"), "tcp", "barred by NCCL_IB_HCA=mlx4")

    def test_a_port_that_reaches_nobody_is_proven_not_to(self):
        said = ["rank 1 (node1) cannot reach rank 0 (node0) by RDMA", "mlx5_10:1 (10.102.1.1)"]
        self.assert_reduced(self.job(bench(), HALAY_HCA="mlx5_10"), "tcp", *said)
        self.assert_failed(self.job(bench(), HALAY_HCA="mlx5_10", HALAY_TRANSPORT="verbs"), *said)

    def test_each_rank_finds_its_own_gid_after_a_hole(self):
        own, other = "10.77.1.2/16 dev roce1", "192.168.9.9/24 dev roce1"
        undo = f"ip address del {own}; ip address add {own}"
        self.addCleanup(self.await_address, 1, "mlx5_1", "0102")
        self.shell(1, f"ip address del {own}; ip address add {other}", undo=undo)
        self.await_address(1, "mlx5_1", "0909")
        self.shell(1, f"ip address add {own}")
        self.await_address(1, "mlx5_1", "0102")
        self.shell(1, f"ip address del {other}")
        first = "/sys/class/infiniband/mlx5_1/ports/1/gids/1"
        self.shell(1, f"while grep -q :0909$ {first}; do sleep 0.1; done")

        ports = [self.run_on(node, [HALAY, "info", "--json"]).rows[0]["rdma"][0] for node in (0, 1)]
        self.assertEqual([port["gid_index"] for port in ports], [1, 2])
        self.assert_reduced(self.job(bench(), HALAY_HCA="mlx5_1"), "verbs")
        forced = self.job(bench(), HALAY_HCA="mlx5_1", NCCL_IB_GID_INDEX=1)
        self.assert_reduced(
            forced, "tcp", "rank 1 (node1)", "NCCL_IB_GID_INDEX=1", "2 = 10.77.1.2 (v2, roce1)"
        )

    def test_links_of_mtu_1500_and_9000_use_the_smaller(self):
        for node, mtu in [(0, 9000), (1, 1500)]:
            self.shell(node, f"ip link set roce1 mtu {mtu}", undo="ip link set roce1 mtu 4200")
        before = self.sent_packets("mlx5_1")
        self.assert_reduced(
            self.job(bench("1M"), HALAY_HCA="mlx5_1", HALAY_IFACE="fabric"), "verbs"
        )
        self.assertGreater((self.sent_packets("mlx5_1") - before) * 1024, 1 << 20)

    def test_info_describes_every_port(self):
        text = self.run_on(0, [HALAY, "info"]).stdout
        for phrase in [
            "mlx5_1:1  taken",
            "ACTIVE (LinkUp), RoCE, 10 Gbit/s, MTU 4096",
            "GID 1 = 10.77.0.2 (v2, roce1), tried first",
            "mlx5_0:1  skipped: it is DOWN",
        ]:
            self.assertIn(phrase, text)
        contained = after("mount -t tmpfs none /dev/infiniband", [HALAY, "info"])
        self.assertIn("/dev/infiniband is missing", self.run_on(0, contained).stdout)

    def check_cards(self, command):
        """An emulated card is as fast as the host's load allows, so it may really be slow."""
        ends = self.job(command)
        problems = [row for row in ends[0].rows if row.get("level") == "problem"]
        for row in problems:
            self.assertRegex(row["what"], r"^(fabric|roce\d) has a slow link ", ends)
        self.assertEqual(ends[0].status, int(bool(problems)), ends)
        self.assertIn(ends[1].status, {0, ends[0].status}, ends)
        return ends

    def test_doctor_says_which_ports_reach_each_other(self):
        ends = self.check_cards([HALAY, "doctor", "--json"])
        (reach,) = (row for row in ends[0].rows if row["check"] == "rdma reach")
        self.assertEqual((reach["level"], reach["host"]), ("ok", "node0"))
        self.assertIn("mlx5_1:1 reaches mlx5_1:1 of node1", reach["what"])
        self.assertIn("mlx5_10:1 reaches no port of node1", reach["what"])

    def test_bench_links_measures_each_pair_of_ports(self):
        ends = self.check_cards(LINKS)
        pairs = [row for row in ends[0].rows if row["collective"] == "rdma-ports"]
        working = [
            (row["from"], row["from_port"], row["to_port"]) for row in pairs if row.get("gbits_s")
        ]
        self.assertEqual(working, [(node, "mlx5_1:1", "mlx5_1:1") for node in ("node0", "node1")])
        self.assertEqual(sum(bool(row["unreachable"]) for row in pairs), 6)
