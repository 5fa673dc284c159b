"""Quantised sums over a real network, judged by their bound and by the cards' own counters."""

from .lab import Cluster, bench

CALLS, SIZE = 8, 4 << 20


class Quantised(Cluster):
    def test_a_host_sends_only_its_quantised_share(self):
        self.up(3)
        for hosts, way, share in ([1, 2, 3], "int8", 66 / 256), ([1, 2, 3] * 2, "int4", 34 / 256):
            before = self.sent_bytes(2, "eno1")
            command = [*bench(str(SIZE), CALLS), "--compress", way]
            ends = self.by_hand(hosts, command)
            self.assertEqual([end.status for end in ends], [0] * len(hosts), ends[0].stderr)
            self.assertIn("quantised", ends[0].stdout)
            buffers = (self.sent_bytes(2, "eno1") - before) / SIZE / (CALLS + 1)
            self.assertAlmostEqual(buffers / (share * 2 * 2 / 3), 1.05, delta=0.1)
