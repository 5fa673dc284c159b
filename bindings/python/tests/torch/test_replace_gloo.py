"""Programs written for Gloo, with and without `--replace-gloo`."""

import ast
import contextlib
import json
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import jobs

HERE = Path(__file__).parent
GUIDE = sorted((HERE.parents[3] / "examples/python/gloo").glob("*.py"))
NOTICE = "HALAY_REPLACE_GLOO is in force"

BESIDE_ANOTHER_BACK_END = """
    import os, sys, pytest, torch, torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=int(os.environ["RANK"]), world_size=2)
    for _ in range(2):
        tensor = torch.ones(1)
        dist.all_reduce(tensor, group=dist.new_group(backend="gloo"))
        assert tensor.item() == 2
    assert sys.modules["halay.torch.distributed"].counters()["calls"] >= 2
    with pytest.raises(RuntimeError, match="cannot replace this group"):
        dist.ProcessGroupGloo(dist.HashStore(), 0, 1)
"""


def run_guide(*flags):
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in GUIDE]
        ports = [listener.getsockname()[1] for listener in listeners]
    arguments = [part for pair in zip(GUIDE, ports) for part in pair]
    env = {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    output = jobs.launch(2, HERE / "run_guide.py", *arguments, flags=flags, env=env).stdout
    losses = [ast.literal_eval(found) for found in re.findall(r"losses: (\[.*\])", output)]
    return losses, [int(found) for found in re.findall(r"carried: (\d+)", output)]


def test_the_guides_programs_give_gloos_losses():
    (expected, by_gloo), (found, by_halay) = run_guide(), run_guide("--replace-gloo")
    assert len(GUIDE) == len(expected) == len(found) == 7
    for program, own, gloos in zip(GUIDE, found, expected):
        assert len(own) == 4 and own == pytest.approx(gloos, rel=1e-5), program.name
    assert by_gloo == [0] * 14 and len(by_halay) == 14 and min(by_halay) >= 256


def test_a_librarys_own_group_is_replaced_and_that_is_said_once():
    job = jobs.launch_code(2, BESIDE_ANOTHER_BACK_END, flags=["--replace-gloo"])
    assert job.stderr.count(NOTICE) == 1


def test_a_python_without_halay_fails_and_says_why():
    code = """
        import sys
        sys.meta_path[:] = [each for each in sys.meta_path if "halay" not in repr(each)]
        import torch.distributed
        torch.distributed.init_process_group("gloo")
    """
    job = jobs.launch_code(1, code, flags=["--replace-gloo"], status=1)
    assert "needs the package halay" in job.stderr


def test_pytorchs_own_suite_passes():
    command = [sys.executable, HERE / "pytorch_suite.py", "halay"]
    job = subprocess.run(command, capture_output=True, text=True, timeout=900, check=True)
    verdicts = json.loads(job.stdout.splitlines()[-1])
    assert [name for name, verdict in verdicts.items() if verdict == "fail"] == []
    # As many as pass with Gloo. The others need GPUs or more ranks.
    assert list(verdicts.values()).count("pass") == 90
