"""Whole jobs: the examples, an elastic job, and the back end under PyTorch's own launchers."""

import os
import re
import subprocess
import sys
from pathlib import Path

import jobs

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[3] / "examples/python"


def accuracy(job):
    return float(re.findall(r"accuracy ([\d.]+)%", job.stdout)[-1])


def python(*arguments):
    job = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=300)
    assert job.returncode == 0, job.stdout + job.stderr
    return job


def test_the_example_learns_fashion_mnist():
    options = ["--data", os.environ["FASHION_MNIST"], "--epochs", 1]
    assert accuracy(jobs.launch(2, EXAMPLES / "torch_mnist.py", *options)) > 78


def test_the_elastic_example_learns():
    job = jobs.launch(1, EXAMPLES / "torch_elastic.py", flags=["--min-np", "1", "--max-np", "1"])
    assert accuracy(job) > 90


def test_the_ddp_example_learns_under_torchrun():
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    assert accuracy(python(*torchrun, "--local-addr", "localhost", EXAMPLES / "torch_ddp.py")) > 90


def test_an_elastic_job_survives_the_loss_of_rank_0():
    flags = ["--min-np", "2", "-H", "localhost:3", "--blacklist-cooldown-range", "600", "600"]
    job = jobs.launch(3, HERE / "elastic_training.py", flags=flags)
    assert job.stdout.count("back at step 4 on 2 ranks") == 2, job.stdout + job.stderr
    assert job.stdout.count("matches one process") == 2


def test_a_newcomer_that_replaces_rank_0_takes_the_survivors_state():
    flags = ["--min-np", "2", "-H", "localhost:2", "--blacklist-cooldown-range", "1", "1"]
    job = jobs.launch(2, HERE / "elastic_training.py", flags=flags)
    assert "[1] back at step 4 on 2 ranks" in job.stdout
    assert job.stdout.count("matches one process") == 2


def test_a_second_death_during_the_sync_leaves_one_commit_whole():
    flags = ["--min-np", "1", "-H", "localhost:3", "--blacklist-cooldown-range", "600", "600"]
    job = jobs.launch(3, HERE / "interrupted_torch_sync.py", flags=flags)
    assert "[1] step 6, weight 6.000, total 6" in job.stdout, job.stdout + job.stderr


def test_the_back_end_starts_again_and_beside_gloo_with_no_launcher(tmp_path):
    python(HERE / "spawned_groups.py", tmp_path)


def test_recent_pytorch_finds_the_back_end_with_no_import():
    code = (
        "import torch.distributed as d;"
        "d.init_process_group('halay', store=d.HashStore(), rank=0, world_size=1);"
        "import torch; print(type(d.group.WORLD._get_backend(torch.device('cpu'))).__name__)"
    )
    assert python("-c", code).stdout == "HalayBackend\n"


def test_one_rank_alone():
    python(HERE / "single_rank.py")
