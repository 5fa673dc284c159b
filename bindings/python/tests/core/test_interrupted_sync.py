"""A sync that a second death cuts short applies wholly or not at all."""

from pathlib import Path

import jobs

PROGRAM = Path(__file__).with_name("interrupted_sync.py")
FLAGS = ["--min-np", "1", "-H", "localhost:3", "--blacklist-cooldown-range", "600", "600"]


def test_a_state_that_saves_within_sync_goes_back_to_its_own_commit():
    job = jobs.launch(3, PROGRAM, "SavesInSync", flags=FLAGS)
    assert "[1] step 6, weight 6, resets 1" in job.stdout, job.stdout + job.stderr


def test_a_state_that_has_overwritten_the_last_commit_ends_the_job():
    job = jobs.launch(3, PROGRAM, "WritesIntoItsCopy", flags=FLAGS, status=None)
    assert job.returncode and "step 6" not in job.stdout
    assert "rank 0's was spoilt" in job.stderr and "leave save()'s copy alone" in job.stderr
