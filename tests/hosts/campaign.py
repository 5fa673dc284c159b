"""Seeded trials: each builds a lab, plants one cause or none, and asks the tools to name it.

As root, from the top of the repository:

    HALAY=target/release/halay python3 -m tests.hosts.campaign --trials 20 --seed 1

That runs 20 trials with a cause, taking the causes in turn, and 20 healthy ones. Name causes to run
only those. A trial that fails prints the command that repeats it.
"""

import argparse
import random
import subprocess
import sys
import unittest
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from .card_trials import CardTrial
from .job_trials import JobTrial

# Each is a method of `Trial`.
CAUSES = [
    *("dead_card", "card_at_10_percent", "card_at_60_percent", "smaller_mtu"),
    *("late_rank_that_changes", "slow_card_in_a_job", "hung_rank"),
]
HEALTHY = ["healthy_cards", "healthy_job"]


class Trial(CardTrial, JobTrial):
    def play(self, cause, seed):
        self.random = random.Random(seed)
        getattr(self, cause)()


def play_here(cause, seed):
    class One(Trial):
        def runTest(self):
            self.play(cause, seed)

    return unittest.TextTestRunner().run(One()).wasSuccessful()


def play_apart(trial):
    """In a process of its own, which gives the lab a name of its own."""
    words = ["-m", "tests.hosts.campaign", trial[0], "--once", "--seed", str(trial[1])]
    run = subprocess.run([sys.executable, *words], capture_output=True, text=True)
    outcome = f"FAILED: python3 {' '.join(words)}\n{run.stderr}" if run.returncode else "right"
    print(f"{trial[0]}, seed {trial[1]}: {outcome}", flush=True)
    return run.returncode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--trials", type=int, default=20, help="with a cause, and as many without")
    parser.add_argument("--seed", type=int, default=1, help="the first trial's; the rest count up")
    parser.add_argument("--at-once", type=int, default=4, help="labs to run at the same time")
    parser.add_argument("--once", action="store_true", help="run one trial of the first cause")
    parser.add_argument("causes", nargs="*", help=f"any of {', '.join(CAUSES + HEALTHY)}")
    options = parser.parse_args()
    if unknown := set(options.causes) - {*CAUSES, *HEALTHY}:
        parser.error(f"there is no cause {unknown.pop()!r}")
    groups = [options.causes] if options.causes else [CAUSES, HEALTHY]
    if options.once:
        return play_here(groups[0][0], options.seed)
    causes = [group[number % len(group)] for group in groups for number in range(options.trials)]
    trials = [(cause, options.seed + number) for number, cause in enumerate(causes)]
    with ThreadPoolExecutor(options.at_once) as pool:
        outcomes = list(pool.map(play_apart, trials))
    right = Counter(cause for cause, is_right in zip(causes, outcomes, strict=True) if is_right)
    for cause, count in Counter(causes).items():
        print(f"{cause}: {right[cause]} of {count}")
    return all(outcomes)


if __name__ == "__main__":
    sys.exit(not main())
