"""Output that must be understood, and output that must be refused."""

import json
import unittest

from comparison import ComparisonError
from comparison.case import RESNET50_BYTES
from comparison.readings import Reading, check_tcp, from_json_lines, from_training_log
from peers import resnet50


def line(**changes):
    return json.dumps({"ranks": 2, "bytes": 8, "time_us": 1.5, **changes}) + "\n"


class Readings(unittest.TestCase):
    def test_rows_are_found_among_a_launchers_prefixes_and_warnings(self):
        output = f"[0]<stdout>:{line(library='An  MPI')}a warning\n{line(bytes=64, time_us=3)}"
        self.assertEqual(from_json_lines(output, 2, [8, 64], "shm"), Reading([1.5, 3], "An MPI"))

    def test_doubtful_output_is_refused(self):
        for output, why in (
            ("", "expected 2 ranks"),
            (line(ranks=1), "expected 2 ranks"),
            (line(bytes=4), r"sizes \[8\]"),
            (line() * 2, r"sizes \[8\]"),
            (line(time_us=0), "impossible"),
            (line(time_us=None), "unreadable"),
            (line(wrong=3), "wrong results"),
            (line(transport="shm"), "expected transport tcp"),
        ):
            with self.subTest(output), self.assertRaisesRegex(ComparisonError, why):
                from_json_lines(output, 2, [8], "tcp")

    def test_shared_memory_cannot_pass_for_tcp(self):
        check_tcp(Reading([6.0, 200.0]), 2, [8, 1 << 20], loopback_bytes=20 << 20)
        with self.assertRaisesRegex(ComparisonError, "crossed loopback"):
            check_tcp(Reading([6.0, 200.0]), 2, [8, 1 << 20], loopback_bytes=1 << 20)
        with self.assertRaisesRegex(ComparisonError, "only shared memory"):
            check_tcp(Reading([0.4, 200.0]), 2, [8, 1 << 20], loopback_bytes=20 << 20)

    def test_training_is_timed_by_its_median_epoch(self):
        log = "".join(f"epoch: loss 0.5, {rate} images/s,\n" for rate in (100, 50000, 40000))
        self.assertEqual(from_training_log(log).times_us, [25.0])
        with self.assertRaises(ComparisonError):
            from_training_log("replicas: 2 of 2 identical bit for bit")

    def test_resnet50_has_its_published_size(self):
        tensors = dict(resnet50.parameters())
        self.assertEqual((len(tensors), 4 * sum(tensors.values())), (161, RESNET50_BYTES))
