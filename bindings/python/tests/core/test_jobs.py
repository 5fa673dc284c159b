"""Whole jobs: how they start, fail and end."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import halay
from jobs import LAUNCHERS, launch, launch_code

HERE = Path(__file__).parent


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_the_tests_of_every_rank(launcher):
    files = [
        HERE / f"ranks_{topic}.py" for topic in ["basics", "collectives", "misuse", "released"]
    ]
    assert launch(3, "-m", "pytest", "-x", *files, launcher=launcher).stdout.count(" passed") == 3


def test_with_no_launcher_the_size_is_one():
    code = "import halay.numpy as hvd; hvd.init(); print(hvd.size(), hvd.allreduce([2.5]))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "1 [2.5]\n"


FAILING = """
    import threading, halay.numpy as hvd
    hvd.init()
    def load_shard():
        # This keeps the process alive for as long as its peers are.
        threading.Thread(target=threading.Event().wait, args=[{linger}]).start()
        raise FileNotFoundError("shard-1.bin")
    if hvd.rank() == 1:
        load_shard()
    hvd.allreduce(1.0)
"""


@pytest.mark.parametrize("linger", [0, 600])
def test_an_exception_ends_the_job_with_its_traceback_last(linger):
    lines = launch_code(3, FAILING.format(linger=linger), status=1, timeout=60).stderr.splitlines()
    repeated = [line.partition(" said: ")[2] for line in lines if " said: " in line]
    assert "Traceback (most recent call last):" in repeated
    assert repeated[-1] == "FileNotFoundError: shard-1.bin"
    assert any("in load_shard" in line for line in repeated)
    assert lines[-2].endswith("shard-1.bin") and "rank 1" in lines[-1]


@pytest.mark.parametrize("library", ["CDLL", "PyDLL"], ids=["without the GIL", "with the GIL"])
def test_a_rank_that_hangs_leaves_its_stack(library, tmp_path):
    code = f"""
        import ctypes, halay.numpy as hvd
        hvd.init()
        hvd.allreduce(1.0, name="first")
        def load_shard():
            ctypes.{library}(None).sleep(600)
        if hvd.rank() == 1:
            load_shard()
        hvd.allreduce(1.0, name="loss")
    """
    settings = {"HALAY_FAILURE_DIR": str(tmp_path), "HALAY_STALL_TIMEOUT": "3"}
    launch_code(2, code, status=1, timeout=60, env=settings)
    account = subprocess.check_output(["halay", "explain", tmp_path], text=True)
    assert "at fault: rank 1 (" in account, account
    hung, waiting = account.split("stack of rank ")[1:]
    assert hung.startswith("1 (") and "in load_shard" in hung, account
    assert "in allreduce" in waiting, account


def test_under_mpirun_the_others_errors_carry_the_cause():
    job = launch_code(2, FAILING.format(linger=600), launcher="mpirun", status=1, timeout=60)
    assert "gave up: FileNotFoundError: shard-1.bin" in job.stderr


@pytest.mark.parametrize("wait", ["hvd.allreduce(1.0)", "hvd.join()", "hvd.barrier()"])
def test_a_wait_releases_the_gil_and_answers_ctrl_c(wait):
    code = f"""
        import contextlib, os, signal, sys, threading, numpy, halay, halay.numpy as hvd
        hvd.init()
        apart = halay._native.OrderedGroup(halay._job.current().world.process_set([0, 1]), "")
        if hvd.rank() == 0:
            # The timer's thread can run only once the wait gives up the GIL.
            sys.setswitchinterval(600)
            threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
            try:
                {wait}
            except KeyboardInterrupt:
                print("interrupted")
        else:
            with contextlib.suppress(hvd.HalayError):
                apart.receive(numpy.zeros(1), 0, 0).wait()
    """
    assert launch_code(2, code, timeout=60).stdout == "[0] interrupted\n"


def test_ctrl_c_interrupts_init():
    code = "import halay.numpy as hvd; print(flush=True); hvd.init()"
    place = {"HALAY_RANK": "0", "HALAY_SIZE": "2", "HALAY_COORDINATOR": f"@alone-{os.getpid()}"}
    with subprocess.Popen(
        [sys.executable, "-c", code],
        env={**os.environ, **place, "HALAY_SECRET": "sesame"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as rank:
        rank.stdout.readline()
        while f"@alone-{os.getpid()}" not in Path("/proc/net/unix").read_text():
            assert rank.poll() is None
        rank.send_signal(signal.SIGINT)
        assert rank.communicate(timeout=60)[1].endswith("KeyboardInterrupt\n")


def test_a_stall_times_out_although_the_wait_is_in_slices():
    code = """
        import halay.numpy as hvd
        hvd.init()
        hvd.allreduce(1.0, name=f"only on rank {hvd.rank()}")
    """
    job = launch_code(2, code, env={"HALAY_STALL_TIMEOUT": "1"}, status=1, timeout=60)
    assert "only on rank" in job.stderr and "HALAY_STALL_TIMEOUT" in job.stderr


def test_mpi4py_communicators():
    code = """
        from mpi4py import MPI
        import halay.numpy as hvd
        rank = MPI.COMM_WORLD.rank
        half = MPI.COMM_WORLD.Split(rank % 2)
        hvd.init(half)
        assert hvd.allgather([rank]).tolist() == [[0, 2], [1]][rank % 2]
        hvd.shutdown()
        half = hvd.ProcessSet(half)
        hvd.init(MPI.COMM_WORLD, [half])
        assert half.ranks == [[0, 2], [1]][rank % 2]
        assert hvd.allgather([rank], process_set=half).tolist() == half.ranks
    """
    launch_code(3, code, launcher="mpirun")


def test_an_elastic_job_survives_the_loss_of_rank_0(tmp_path):
    code = """
        import json, os, signal, halay.numpy as hvd
        hvd.init()
        state = hvd.elastic.ObjectState(step=0, total=0, sizes=[])
        resets = []
        state.register_reset_callbacks([lambda: resets.append(hvd.size())])

        @hvd.elastic.run
        def train(state):
            state.sizes.append(hvd.size())
            # It goes on until a newcomer has taken the place of rank 0.
            while state.step < 10 or len(state.sizes) < 3:
                state.total += 1
                if state.step == 5 and os.environ["HALAY_WORKER"] == "0":
                    os.kill(os.getpid(), signal.SIGKILL)
                hvd.barrier()
                state.step += 1
                state.commit()

        train(state)
        print(json.dumps([hvd.rank(), state.total - state.step, state.sizes, resets]))
    """
    flags = ["--min-np", "2", "-H", "localhost:3", "--blacklist-cooldown-range", "1", "1"]
    env = {"HALAY_TIMELINE": str(tmp_path / "trace")}
    lines = launch_code(3, code, flags=flags, env=env).stdout.splitlines()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["trace", "trace.2", "trace.3"]
    assert sorted(json.loads(line.partition(" ")[2]) for line in lines) == [
        [0, 0, [3, 2, 3], []],
        [1, 0, [3, 2, 3], [2, 3]],
        [2, 0, [3, 2, 3], [2, 3]],
    ]


def test_an_elastic_job_does_not_retry_a_mismatch():
    code = """
        import halay.numpy as hvd
        hvd.init()
        train = hvd.elastic.run(lambda state: hvd.allreduce([1.0] * (1 + hvd.rank())))
        train(hvd.elastic.ObjectState())
    """
    job = launch_code(2, code, flags=["--min-np", "1", "-H", "localhost:2"], status=1, timeout=60)
    assert "disagree on the length" in job.stderr


def make_task():
    def task(scale, *, size):
        import halay.numpy as hvd

        hvd.init()
        print("unfinished line", end="")
        if size < 0 and hvd.rank() == 1:
            raise KeyError("no such size")
        return hvd.rank(), int(hvd.allreduce(scale, op=hvd.Sum)), b"x" * size

    return task


@pytest.mark.parametrize("how", [{}, {"min_num_proc": 2, "hosts": "localhost:2"}])
def test_run_returns_each_ranks_result(how, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    monkeypatch.chdir(tmp_path)
    results = halay.run(make_task(), [21], {"size": 300_000}, np=2, **how)
    assert results == [(rank, 42, b"x" * 300_000) for rank in range(2)]
    assert sorted(capsys.readouterr().out.splitlines()) == [
        f"[{rank}] unfinished line" for rank in range(2)
    ]
    assert not list(tmp_path.iterdir())


def test_run_stays_on_its_host_in_a_slurm_task(monkeypatch):
    allocation = {"JOB_ID": "7", "JOB_NODELIST": "localhost", "TASKS_PER_NODE": "2", "PROCID": "1"}
    for name, value in allocation.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert len(halay.run(make_task(), [21], {"size": 1}, np=2)) == 2


def test_run_raises_from_the_ranks_exception():
    with pytest.raises(halay.HalayError, match="status 1") as caught:
        halay.run(make_task(), [1], {"size": -1}, num_proc=2)
    assert repr(caught.value.__cause__) == "KeyError('no such size')"
