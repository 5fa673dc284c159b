"""Tuning on links between hosts."""

from .lab import BENCH, Cluster


class Tuning(Cluster):
    def test_a_network_is_measured_and_its_file_applies_only_there(self):
        self.up(2)
        path, hosts = self.home / "network.tuning", [1, 1, 2]
        ends = self.by_hand(hosts, [*BENCH, "--save-tuning", path])
        self.assert_reduced(ends, 3, "over shm+tcp")
        self.assertIn("fabric = network\n", path.read_text())

        ends = self.by_hand(hosts, HALAY_TUNING=path)
        self.assert_reduced(ends, 3, "over shm+tcp")
        self.assertNotIn("HALAY_TUNING", "".join(end.stderr for end in ends))
        self.assert_reduced(self.by_hand([1, 1], HALAY_TUNING=path), 2, "has no effect")
