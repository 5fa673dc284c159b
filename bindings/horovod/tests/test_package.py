"""The names and the command of halay-horovod."""

import importlib
import os
import socket
import subprocess
import sys

import horovod
import pytest
from horovod.common import util
from horovod.runner.common.util.env import get_env_rank_and_size
from horovod.runner.util.threads import in_thread

import halay


def run(*command, **variables):
    env = {**os.environ, **variables}
    return subprocess.run(command, capture_output=True, text=True, timeout=120, env=env)


@pytest.mark.parametrize(
    ("module", "source", "names"),
    [
        ("common.basics", "numpy", "init rank Average"),
        ("common.elastic", "elastic", "State ObjectState"),
        ("common.exceptions", "exceptions", "HorovodInternalError HostsUpdatedInterrupt"),
        ("common.process_sets", "numpy", "ProcessSet global_process_set add_process_set"),
        ("torch", "torch", "allreduce DistributedOptimizer HorovodInternalError"),
        ("torch.compression", "torch", "Compression"),
        ("torch.elastic", "torch.elastic", "run TorchState ElasticSampler"),
        ("torch.elastic.sampler", "torch.elastic", "ElasticSampler"),
        ("torch.elastic.state", "torch.elastic.state", "StateHandler set_handler_registry"),
        ("torch.functions", "torch", "broadcast_object broadcast_parameters"),
        ("torch.mpi_ops", "torch", "synchronize is_homogeneous"),
        ("torch.optimizer", "torch", "DistributedOptimizer"),
        ("torch.sync_batch_norm", "torch", "SyncBatchNorm"),
    ],
)
def test_horovods_modules_hold_halays_objects(module, source, names):
    module, source = map(importlib.import_module, (f"horovod.{module}", f"halay.{source}"))
    assert all(getattr(module, name) is getattr(source, name) for name in names.split())


def test_horovodrun_takes_horovods_flags_and_passes_on_the_status():
    code = (
        "import horovod, os, sys; from halay import numpy as hvd; hvd.init();"
        "print(os.environ['HOROVOD_RANK'], 'of', os.environ['HOROVOD_SIZE'], sys.argv[1:]);"
        "hvd.barrier(); sys.exit(7 * hvd.rank())"
    )
    flags = ["-np", "2", "-H", "localhost:2", "--gloo", "--fusion-threshold-mb", "8"]
    job = run("horovodrun", *flags, sys.executable, "-c", code, "a b")
    assert sorted(job.stdout.splitlines()) == ["[0] 0 of 2 ['a b']", "[1] 1 of 2 ['a b']"]
    assert job.returncode == 7


ELASTIC = """
import os
import horovod
from halay import elastic, numpy as hvd

hvd.init()
names = "RANK SIZE LOCAL_RANK LOCAL_SIZE CROSS_RANK CROSS_SIZE HOSTNAME".split()

@elastic.run
def train(state):
    print(*(os.environ[f"HOROVOD_{name}"] for name in names), flush=True)
    hvd.barrier()
    if (hvd.rank(), hvd.size()) == (0, 2):
        os._exit(1)
    hvd.barrier()

train(elastic.ObjectState())
"""


def test_an_elastic_worker_has_horovods_variables_for_each_group():
    flags = ["-np", "2", "--min-np", "1", "-H", "localhost:2"]
    job = run("horovodrun", *flags, sys.executable, "-c", ELASTIC)
    places = ["[0] 0 2 0 2 0 1", "[1] 0 1 1 1 0 1", "[1] 1 2 1 2 0 1"]
    assert sorted(job.stdout.splitlines()) == [f"{each} {socket.gethostname()}" for each in places]


WARM_UP = """
import os, time
from halay import elastic, numpy as hvd

hvd.init()
warm_up = lambda: hvd.broadcast_object("warm", 0)
warm_up()
state = elastic.ObjectState()
state.register_reset_callbacks([warm_up])

@elastic.run
def train(state):
    if os.environ["HALAY_WORKER"] == "1":
        os._exit(1)
    hvd.barrier()
    while hvd.size() == 1:
        time.sleep(0.05)
        state.commit()

train(state)
print(hvd.size())
"""


def test_a_reset_callback_meets_the_calls_that_a_newcomer_makes_before_run():
    flags = [
        "-np",
        "2",
        "--min-np",
        "1",
        "-H",
        "localhost:2",
        "--blacklist-cooldown-range",
        "1",
        "1",
    ]
    job = run("horovodrun", *flags, sys.executable, "-c", WARM_UP)
    assert sorted(job.stdout.splitlines()) == ["[0] 2", "[2] 2"], job.stderr


def test_run_returns_each_ranks_result():
    assert horovod.run is halay.run
    assert horovod.run(get_env_rank_and_size, np=2, use_gloo=True) == [(0, 2), (1, 2)]


def test_it_warns_only_if_horovod_is_installed_too(tmp_path):
    importing = [sys.executable, "-c", "import horovod"]
    assert run(*importing).stderr == ""
    (tmp_path / "horovod-0.28.1.dist-info").mkdir()
    (tmp_path / "horovod-0.28.1.dist-info/METADATA").write_text("Name: horovod\nVersion: 0.28.1\n")
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    assert "both Horovod 0.28.1 and halay-horovod" in run(*importing, PYTHONPATH=path).stderr


def test_env_restores_what_it_set(monkeypatch):
    monkeypatch.setenv("KEPT", "old")
    with util.env(KEPT="new", PMI_RANK="3", PMI_SIZE="4", ABSENT=None):
        assert (os.environ["KEPT"], get_env_rank_and_size()) == ("new", (3, 4))
        assert "ABSENT" not in os.environ
    assert (os.environ["KEPT"], get_env_rank_and_size()) == ("old", (0, 1))
    with util.env(HOROVOD_RANK="1"), pytest.raises(RuntimeError, match="HOROVOD_SIZE"):
        get_env_rank_and_size()


def test_other_helpers():
    assert util.extension_available("torch") and not util.extension_available("mxnet")
    assert util.is_version_greater_equal_than("2.10.0", "2.9")
    assert not util.is_version_greater_equal_than("2.9.0rc1", "2.9")
    seen = []
    in_thread(seen.append, (1,)).join()
    in_thread(lambda: 1 / 0, silent=True).join()
    assert seen == [1]
