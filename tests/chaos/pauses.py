"""Measures for how long each fault of the network holds a job up. It needs an idle machine."""

import argparse
import random
import statistics
import time

from .network import Network
from .upsets import Job, changed_bytes, lost_card, outage, reset, sockets

HOSTS = (1, 2)


def pause_ms(job: Job, since: float) -> float:
    """The longest that rank 0 has stood still after the time `since`."""
    job.follow(lambda: True)
    spans = [map(float, line.split()[1:]) for line in job.said(0, "paused")]
    return 1e3 * max([0, *(end - max(start, since) for start, end in spans)])


def measure(network: Network, job: Job, fault: str) -> float:
    since = time.time()
    if fault == "a reset of every socket":
        reset(network, 2, sockets(network, 2))
    elif fault == "a changed byte":
        with changed_bytes(network, 2, 8000):
            time.sleep(0.3)
    elif fault == "a silent card":
        with lost_card(network, 2, random.randrange(2), is_noticed=False):
            time.sleep(3)
    else:
        with outage(network, 2):
            time.sleep(random.uniform(1, 10))
            since = time.time()
    time.sleep(2.5)
    return pause_ms(job, since)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python3 -m tests.chaos.pauses", description=__doc__)
    parser.add_argument("programs", help="the directory that holds healing-rank")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--round-trip-ms", type=int, default=0)
    options = parser.parse_args()
    program = [f"{options.programs}/healing-rank", "steady"]
    faults = ["a reset of every socket", "a changed byte", "a silent card", "the end of an outage"]
    with Network(2, options.round_trip_ms) as network, Job(network, program, HOSTS) as job:
        time.sleep(2)
        for fault in faults:
            pauses = [measure(network, job, fault) for _ in range(options.rounds)]
            print(f"{fault}: median {statistics.median(pauses):.0f} ms, worst {max(pauses):.0f} ms")
        if not job.finish():
            raise SystemExit(f"the job failed:\n{job.remarks()}")


main()
