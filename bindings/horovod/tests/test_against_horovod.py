"""One script on real Horovod, whose environment $REAL_HOROVOD names, and on halay-horovod."""

import os
import subprocess
import sys
from pathlib import Path

import torch
from torch.testing import assert_close

SCRIPT = Path(__file__).with_name("same_results.py")


def results(folder, command, env):
    folder.mkdir()
    subprocess.run([*command, SCRIPT, folder], env=env, check=True, timeout=300)
    modules, by_rank = zip(*(torch.load(folder / f"{rank}.pt") for rank in range(2)))
    return modules[0].partition(".")[0], by_rank


def test_both_give_the_same_results(tmp_path):
    programs = Path(os.environ["REAL_HOROVOD"]) / "bin"
    bare = {"PATH": f"{programs}:{os.defpath}", "OMP_NUM_THREADS": "1", "MPIEXEC_TIMEOUT": "120"}
    mpiexec = [programs / "mpiexec", "-np", "2", programs / "python"]
    peer, expected = results(tmp_path / "horovod", mpiexec, bare)
    ours, found = results(tmp_path / "halay", ["horovodrun", "-np", "2", sys.executable], None)
    assert (peer, ours) == ("horovod", "halay")
    assert len(expected[1]) == 67
    assert_close(found, expected)
