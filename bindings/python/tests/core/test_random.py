"""Each call of a random program gives the right value or an error. SEED replays or varies them."""

import os
from pathlib import Path

import pytest

from jobs import launch

STEPS = 150


@pytest.mark.parametrize("ranks", range(2, 10))
def test_a_random_program(ranks):
    seed = os.environ.get("SEED", ranks)
    env = {"HALAY_TRANSPORT": "tcp" if ranks % 3 == 0 else "auto", "HALAY_STALL_TIMEOUT": "60"}
    job = launch(ranks, Path(__file__).with_name("random_program.py"), seed, STEPS, env=env)
    counts = [line.split()[1:] for line in job.stdout.splitlines()]
    assert len(counts) == ranks
    assert all(int(calls) > STEPS / 2 and int(errors) > 0 for calls, errors in counts), counts
