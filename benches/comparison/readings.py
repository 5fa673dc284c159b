"""Turns a contender's output into times, and refuses times that measure the wrong thing."""

import json
import math
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from . import ComparisonError

# Shared memory takes under 1 µs for a small message; the system calls of TCP take 4 µs or more.
FASTEST_TCP_US = 2.0
# The timing method makes five calls to warm up, and at least three in a repeat.
FEWEST_CALLS = 8


@dataclass(frozen=True)
class Reading:
    """One run of one contender."""

    times_us: Sequence[float]
    """One for each row of the case."""
    library: str = ""
    """A peer's own account of its name and version."""
    distance_ns: float | None = None
    """Between the cores, if it was the same for the whole round."""


def from_json_lines(output: str, ranks: int, sizes: Sequence[int], transport: str) -> Reading:
    """Reads `halay bench --json` or a program in peers/, with any launcher's line prefixes."""
    try:
        rows = [json.loads(text) for text in re.findall(r'\{\s*".*\}', output)]
        found = [(row["ranks"], row["bytes"]) for row in rows]
        times_us = [float(row["time_us"]) for row in rows]
    except (KeyError, TypeError, ValueError) as error:
        raise ComparisonError(f"unreadable output ({error!r}):\n{output}") from error
    # Under another MPI's launcher, each process quietly becomes rank 0 of 1.
    if found != [(ranks, size) for size in sizes]:
        raise ComparisonError(f"expected {ranks} ranks and sizes {list(sizes)}:\n{output}")
    if not all(0 < time < math.inf for time in times_us):
        raise ComparisonError(f"impossible times:\n{output}")
    # Only Halay prints these keys. The peers' programs exit on a wrong result.
    if any(row.get("wrong") for row in rows):
        raise ComparisonError(f"wrong results:\n{output}")
    if any(row.get("transport", transport) != transport for row in rows):
        raise ComparisonError(f"expected transport {transport}:\n{output}")
    return Reading(times_us, " ".join(rows[0].get("library", "").split()))


def from_training_log(output: str) -> Reading:
    """Reads examples/mnist: the time for one image in the median epoch."""
    rates = [int(rate) for rate in re.findall(r"\b([1-9]\d*) images/s", output)]
    if not rates:
        raise ComparisonError(f"no images/s in the output:\n{output}")
    return Reading([1e6 / statistics.median(rates)])


def check_tcp(reading: Reading, ranks: int, sizes: Sequence[int], loopback_bytes: int) -> None:
    """Raises if a run that was meant for TCP took a short cut through shared memory.

    Traffic gives the large sizes away, and time the small ones.
    """
    least_bytes = FEWEST_CALLS * 2 * (ranks - 1) * sum(sizes)
    if loopback_bytes < least_bytes:
        raise ComparisonError(
            f"not on TCP: {loopback_bytes:,} bytes crossed loopback, not {least_bytes:,} or more"
        )
    if (fastest := min(reading.times_us)) < FASTEST_TCP_US:
        raise ComparisonError(f"not on TCP: only shared memory can take {fastest:.2f} µs")
