"""Data over Soft-RoCE, within one guest and between two."""

import os

from tests.verbs.lab import HALAY, NODES, PACKET_BYTES, RANKS, Guests, bench

WORKING = {"HALAY_HCA": "mlx5_1"}


class Transport(Guests):
    def assert_carried(self, bytes_at_least, work):
        before = self.sent_packets("mlx5_1")
        ends = work()
        self.assertGreater((self.sent_packets("mlx5_1") - before) * PACKET_BYTES, bytes_at_least)
        self.assert_passed(ends)
        return ends

    def test_every_rule_of_a_link_on_one_rail_and_on_several(self):
        self.run_on(0, [RANKS, "rules"], **WORKING)
        plain = {"NCCL_IB_USE_INLINE": 0, "NCCL_IB_PCI_RELAXED_ORDERING": 0, "NCCL_IB_TC": 0}
        self.run_on(0, [RANKS, "rules"], NCCL_IB_QPS_PER_CONNECTION=3, **plain, **WORKING)

    def test_every_collective_within_one_guest(self):
        launch = [HALAY, "run", "-np", "2", RANKS, "collectives"]
        ends = self.assert_carried(
            20 << 20, lambda: [self.run_on(0, launch, HALAY_TRANSPORT="verbs", **WORKING)]
        )
        self.assertEqual(ends[0].stdout.count("over verbs"), 2)

    def test_every_collective_between_two_guests(self):
        ends = self.assert_carried(
            10 << 20, lambda: self.job([RANKS, "collectives"], nodes=(0, 1, 0), **WORKING)
        )
        self.assertEqual([end.stdout for end in ends], ["over shm+verbs\n"] * 3)

    def test_mnist_between_two_guests(self):
        command = [
            os.environ["MNIST"],
            "--data",
            os.environ["MNIST_DATA"],
            "--epochs",
            "1",
            "--batch",
            "64",
        ]
        ends = self.assert_carried(
            10 << 20, lambda: self.job(command, HALAY_TRANSPORT="verbs", **WORKING)
        )
        self.assertIn("2 of 2 identical bit for bit", ends[0].stdout)
        self.assertRegex(ends[0].stdout, r"accuracy [5-9]\d")

    def test_64_mib_passes_the_limit_of_8_on_a_message(self):
        ends = self.assert_carried(64 << 20, lambda: self.job(bench("64M"), **WORKING))
        self.assert_reduced(ends, "verbs")

    def test_only_tensors_travel_in_the_clear_and_the_first_line_says_so(self):
        def job(element_type, **settings):
            command = [*bench("256K"), "-d", element_type]
            command[2] = "broadcast"
            before = self.sent_packets("mlx5_1")
            ends = self.job(command, **WORKING, **settings)
            self.assert_passed(ends)
            carried = (self.sent_packets("mlx5_1") - before) * PACKET_BYTES
            return carried >= 256 << 10, "in the clear, over RDMA" in ends[0].stderr

        self.assertEqual(job("float"), (True, True))
        self.assertEqual(job("uint8"), (False, True))
        self.assertEqual(job("float", HALAY_ENCRYPT="required"), (False, False))

    def test_a_freed_buffer_whose_address_comes_again_sends_nothing_stale(self):
        self.assert_carried(8 << 20, lambda: self.job([RANKS, "reuse"], **WORKING))

    def test_ordinary_memory_travels_with_next_to_no_copies(self):
        for nodes in [(0, 1), (0, 1, 0)]:
            ends = self.job([RANKS, "copies"], nodes=nodes, HALAY_TRANSPORT="verbs", **WORKING)
            self.assert_passed(ends)
            for end in ends:
                self.assertLess(int(end.stdout.split()[1]), (16 << 20) // 100, ends)

    def test_no_registration_outlives_its_call(self):
        self.assert_passed(self.job([RANKS, "remap"], **WORKING))

    def test_every_collective_writes_straight_to_its_output(self):
        self.assert_passed(self.job([RANKS, "direct"], **WORKING))

    def test_so_they_do_on_several_rails_with_the_writes_of_adaptive_routing(self):
        settings = {"NCCL_IB_QPS_PER_CONNECTION": 3, "NCCL_IB_ADAPTIVE_ROUTING": 1}
        self.assert_passed(self.job([RANKS, "direct"], nodes=(0, 1, 0), **settings, **WORKING))

    def test_forking_during_a_transfer_leaves_the_parent_unharmed(self):
        self.assert_carried(8 << 20, lambda: self.job([RANKS, "fork"], **WORKING))

    def start_receiving(self):
        # The device then gives up after 7.5 s, well before the progress clock would.
        settings = {"HALAY_IFACE": "fabric", "HALAY_PEER_TIMEOUT": 14, "HALAY_STALL_TIMEOUT": 60}
        receiver, sender = self.start_job([[RANKS, "receive"]] * 2, **settings, **WORKING)
        self.assertTrue(NODES[0].await_line(receiver[1], "received"))
        return receiver, sender

    def test_a_peer_that_is_killed_while_we_only_receive_is_named(self):
        receiver, sender = self.start_receiving()
        NODES[1].kill(sender[1])
        end = self.finish(receiver)
        self.assert_failed([end], "rank 1 (node1)")
        self.assertNotIn("HALAY_STALL_TIMEOUT", end.stderr)

    def test_a_port_that_goes_down_while_we_only_receive_is_named(self):
        for node, said in [
            (1, "own RDMA port mlx5_1:1 went down"),
            (0, "the far port may be down"),
        ]:
            receiver, sender = self.start_receiving()
            try:
                self.shell(node, "ip link set roce1 down")
                NODES[1].release(sender[1])
                self.assert_failed(
                    [self.finish(receiver), self.finish(sender)], "rank 1 (node1)", said
                )
            finally:
                self.shell(node, "ip link set roce1 up")
                self.await_address(node, "mlx5_1", f"0{node}02")
