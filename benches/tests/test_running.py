"""Real processes that succeed, fail and hang, and the rounds made of them."""

import os
import unittest
from unittest import mock

from comparison import ComparisonError
from comparison.case import Case
from comparison.ratios import Target
from comparison.readings import Reading
from comparison.rounds import run_round
from comparison.running import Contender, run


def shell(script, name="peer", **settings):
    return Contender(name, ["sh", "-c", script], settings)


def case_of(peers, measure):
    return Case("Title", ["row"], Target(), shell("true", "Halay"), peers, measure)


class Running(unittest.TestCase):
    def test_only_the_contenders_own_settings_reach_it(self):
        contender = shell('echo "$HALAY_ALGO/$FI_PROVIDER/$OTHER"', FI_PROVIDER="tcp")
        with mock.patch.dict(os.environ, HALAY_ALGO="ring", FI_PROVIDER="shm", OTHER="kept"):
            self.assertEqual(run(contender, 60), "/tcp/kept\n")

    def test_a_hang_is_cut_short(self):
        with self.assertRaisesRegex(ComparisonError, "still running after 0.1 s"):
            run(shell("sleep 600 & wait"), 0.1)

    def test_a_missing_program_is_an_error(self):
        with self.assertRaisesRegex(ComparisonError, "cannot start"):
            run(Contender("peer", ["/nonexistent/mpiexec"]), 60)

    def test_a_failing_peer_ends_the_round_with_its_name_command_and_words(self):
        case = case_of([shell("echo no fabric >&2; exit 3", "Some MPI")], lambda c: run(c, 60))
        with self.assertRaisesRegex(
            ComparisonError, r"Some MPI failed\n\$ sh -c .*\nexit status 3\nno fabric"
        ):
            run_round(case, lambda: 30)

    def test_rounds_run_everyone_once_in_changing_order(self):
        def measure(contender):
            order.append(contender.name)
            return Reading([1.0])

        case = case_of([shell("true", name) for name in "abc"], measure)
        orders = set()
        for _ in range(20):
            order = []
            self.assertEqual(sorted(run_round(case, lambda: 30)), ["Halay", "a", "b", "c"])
            self.assertEqual(sorted(order), ["Halay", "a", "b", "c"])
            orders.add(tuple(order))
        self.assertGreater(len(orders), 1)
