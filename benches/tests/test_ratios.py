"""The arithmetic, against figures worked out on paper, and its table."""

import unittest

from comparison import report
from comparison.ratios import Target, against_fastest, mean_ratio

HALAY = [[1.0, 100.0], [2.0, 200.0], [4.0, 400.0]]
PEERS = {
    "eager": [[8.0, 900.0], [10.0, 900.0], [4.0, 900.0]],
    "ring": [[0.5, 50.0], [9.0, 100.0], [9.0, 1600.0]],
}
ROWS = against_fastest(HALAY, PEERS)


class Ratios(unittest.TestCase):
    def test_each_row_meets_the_peer_with_the_lowest_median(self):
        found = [(row.halay_us, row.peer, row.peer_us, row.ratio.of_medians) for row in ROWS]
        self.assertEqual(found, [(2.0, "eager", 8.0, 4.0), (200.0, "ring", 100.0, 0.5)])

    def test_the_spread_pairs_times_of_the_same_round(self):
        self.assertEqual([row.ratio.by_round for row in ROWS], [[8.0, 5.0, 1.0], [0.5, 0.5, 4.0]])

    def test_the_mean_is_geometric(self):
        mean = mean_ratio(ROWS)
        self.assertAlmostEqual(mean.of_medians, 2**0.5)
        for found, expected in zip(mean.by_round, [2.0, 2.5**0.5, 2.0], strict=True):
            self.assertAlmostEqual(found, expected)

    def test_a_missing_round_is_not_passed_over(self):
        with self.assertRaises(ValueError):
            against_fastest(HALAY, {"eager": PEERS["eager"][:2]})

    def test_a_target_needs_both_its_parts(self):
        self.assertTrue(Target(each_row=0.5, geometric_mean=1.4).is_met(ROWS))
        self.assertTrue(Target(geometric_mean=1.4).is_met(ROWS))
        self.assertFalse(Target(each_row=0.51, geometric_mean=1.4).is_met(ROWS))
        self.assertFalse(Target(each_row=0.5, geometric_mean=1.42).is_met(ROWS))

    def test_the_table_marks_what_is_missed(self):
        table = report.table("Title", ["small", "large"], ROWS, Target(1.0, 1.3))
        self.assertEqual(
            table.splitlines()[4:],
            [
                "| small | 2.00 | eager | 8.00 | 4.00 | 1.00 to 8.00 | 1.0: met |",
                "| large | 200 | ring | 100 | 0.50 | 0.50 to 4.00 | 1.0: **missed** |",
                "| geometric mean |  |  |  | 1.41 | 1.58 to 2.00 | 1.3: met |",
            ],
        )
