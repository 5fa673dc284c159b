import itertools
import unittest

from comparison.case import Case
from comparison.ratios import Target
from comparison.readings import Reading
from comparison.rounds import by_distance, run_round
from comparison.running import Contender


def times_on(distances):
    """A round on a machine whose every time is its distance. Also returns the number of runs."""
    distances, now, runs = iter(distances), [0], []

    def probe():
        now[0] = next(distances)
        return now[0]

    def measure(contender):
        runs.append(contender)
        return Reading([now[0]])

    halay, *peers = (Contender(name, []) for name in "abcd")
    readings = run_round(Case("", [""], Target(), halay, peers, measure, is_brief=True), probe)
    return [(*readings[name].times_us, readings[name].distance_ns) for name in "abcd"], len(runs)


class Round(unittest.TestCase):
    def test_a_steady_machine_runs_each_contender_once(self):
        self.assertEqual(times_on(itertools.repeat(30)), ([(30, 30)] * 4, 4))

    def test_those_that_ran_before_the_cores_moved_run_again(self):
        self.assertEqual(times_on([30, 31, 30, *[120] * 9]), ([(120, 120)] * 4, 7))

    def test_a_restless_machine_still_ends_its_round_and_claims_no_distance(self):
        readings, _ = times_on(itertools.cycle([30, 120]))
        self.assertEqual([distance for _, distance in readings], [None] * 4)


class Distances(unittest.TestCase):
    def test_near_and_far_rounds_are_kept_apart_and_restless_ones_left_out(self):
        self.assertEqual(by_distance([220, 25, None, 200, 30]), {220: [0, 3], 25: [1, 4]})

    def test_all_rounds_count_if_none_has_a_distance(self):
        self.assertEqual(by_distance([None, None]), {None: [0, 1]})
