"""Strikes running jobs with seeded faults of the network, and checks that none of them notices."""

import argparse
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from .network import Network
from .upsets import Job, strike

BRIEF = ["reset one", "reset all", "changed bytes"]
FAULTS = [*BRIEF, *BRIEF, "lost card", "outage"]
FAULTS_A_JOB = 25
PEER_TIMEOUT_S = 5
# The period of the ranks' results.
STEPS = 8
# Outages with less between them are one outage, which may be longer than the timeout.
BETWEEN_OUTAGES_S = 1.5


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python3 -m tests.chaos.healing", description=__doc__)
    add = parser.add_argument
    add("programs", help="the directory that holds healing-rank, such as target/debug")
    add("--faults", type=int, default=1000, help="how many (1000)")
    add("--each", type=int, default=FAULTS_A_JOB, help=f"how many in a job ({FAULTS_A_JOB})")
    add("--seed", type=int, default=0, help="that of the first job; each has the next (0)")
    add("--jobs", type=int, default=4, help="how many run at once (4)")
    return parser.parse_args()


def results(job: Job) -> set[tuple[int, str]]:
    return {(rank, line) for rank in job.lines for line in job.said(rank, "step")}


def undisturbed(program: str) -> set[tuple[int, str]]:
    with Network(cards=2) as network, Job(network, [program, "0"]) as job:
        if not (job.await_steps(STEPS) and job.finish()):
            sys.exit(f"the job fails with no fault:\n{job.remarks()}")
        return results(job)


def play(program: str, seed: int, faults: int, expected) -> tuple[bool, Counter]:
    """Every fourth job has a long round trip, and every fifth sends its tensors in the clear."""
    dice, made = random.Random(seed), Counter()
    round_trip_ms, encryption = 50 * (seed % 4 == 3), "off" if seed % 5 == 4 else "auto"
    settings = {"PEER_TIMEOUT": PEER_TIMEOUT_S, "ENCRYPT": encryption}
    command = [program, str(dice.randrange(STEPS))]
    with Network(2, round_trip_ms) as network, Job(network, command, **settings) as job:

        def make(fault: str) -> None:
            made[fault] += 1
            strike(network, dice, fault, 0.8 * PEER_TIMEOUT_S, disturb_recovery)
            if fault not in BRIEF:
                disturb_recovery()

        def disturb_recovery() -> None:
            if made.total() < faults and dice.random() < 0.3:
                time.sleep(dice.choice([0, 0.002, 0.1, 0.3]))
                make(dice.choice(BRIEF))

        calm_at = 0.0
        while made.total() < faults and job.running:
            # Else the faults would hold the job in its first few calls.
            if dice.random() < 0.2 and not job.await_steps(1):
                break
            fault = dice.choice(FAULTS)
            time.sleep(
                dice.uniform(0, 0.3) if fault in BRIEF else max(0, calm_at - time.monotonic())
            )
            if made.total() == faults - 1:
                job.stop()
            make(fault)
            if fault not in BRIEF:
                calm_at = time.monotonic() + BETWEEN_OUTAGES_S
        is_well = job.finish() and results(job) <= expected
    steps, warnings = len(job.said(0, "step")), len(job.said(0, "halay: warning: a connection"))
    what = f"seed {seed}, round trip {round_trip_ms} ms, encryption {encryption}"
    how = f"{made.total()} faults, {steps} steps, {warnings} warnings"
    wrong = f"; wrong: {sorted(results(job) - expected)}\n{job.remarks()}"
    print(f"ok: {what}: {how}" if is_well else f"FAILED: {what}: {how}{wrong}", flush=True)
    return is_well, made


def main() -> int:
    options = arguments()
    program = f"{options.programs}/healing-rank"
    expected = undisturbed(program)
    shares = [min(options.each, left) for left in range(options.faults, 0, -options.each)]
    with ThreadPoolExecutor(options.jobs) as pool:
        jobs = enumerate(shares, options.seed)
        outcomes = list(pool.map(lambda job: play(program, *job, expected), jobs))
    made = sum((made for _, made in outcomes), Counter())
    print(", ".join(f"{count} {fault}" for fault, count in made.most_common()))
    print(f"{sum(is_well for is_well, _ in outcomes)} of {len(shares)} jobs gave the right bits")
    return not all(is_well for is_well, _ in outcomes)


sys.exit(main())
