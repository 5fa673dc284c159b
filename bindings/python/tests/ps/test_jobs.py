"""Whole jobs. MNIST_DATA is the folder of scripts/fetch-mnist, and EXAMPLES is examples/python."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from jobs import launch, launch_code

# Worker 1 does what its argument says, once all have taken a step.
UPSET = """
    import os, signal, sys
    import halay.numpy as hvd, halay.ps, numpy as np

    weights = np.zeros(3, np.float32)
    role = halay.ps.start([weights], 1.0, servers=1, mode=sys.argv[1])
    if isinstance(role, halay.ps.Server):
        print(role.wait())
        sys.exit()
    with role as worker:
        worker.step([-np.ones(3)])
        while worker.updates < (1 if sys.argv[1] == "synchronous" else 2):
            worker.pull()
        if worker.index == 1:
            exec(sys.argv[2])
        worker.step([-np.ones(3)])
        worker.finish(pull=True)
    print("trained", weights)
"""


def mnist(*flags):
    script = Path(os.environ["EXAMPLES"], "mnist_parameter_server.py")
    return [script, "--data", os.environ["MNIST_DATA"], "--epochs", "1", *flags]


def accuracy(output):
    return float(re.search(r"test accuracy (\S+)", output)[1])


@pytest.fixture(autouse=True)
def one_thread_each(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def test_the_calls():
    launch(3, "-m", "pytest", "-x", Path(__file__).with_name("ranks_calls.py"))


def test_two_workers_match_one_process_with_the_combined_batch():
    alone = accuracy(launch(1, *mnist("--batch-size", "256")).stdout)
    job = launch(3, *mnist("--batch-size", "128", "--servers", "1"), launcher="mpirun")
    assert alone > 0.78 and accuracy(job.stdout) == pytest.approx(alone, abs=0.003)
    assert "served 234 updates" in job.stdout


def test_the_tasks_of_tf_config_train_and_all_exit(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        address = f"localhost:{reserved.getsockname()[1]}"
    cluster = {"chief": [address], "worker": ["localhost:1"], "ps": ["localhost:2"]}
    command = [sys.executable, *mnist("--batch-size", "128", "--staleness", "2")]
    with ExitStack() as running:
        tasks = []
        for job in "ps", "worker", "chief":
            config = json.dumps({"cluster": cluster, "task": {"type": job, "index": 0}})
            env = {**os.environ, "TF_CONFIG": config, "HOME": str(tmp_path)}
            tasks.append(subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True))
            running.enter_context(tasks[-1])
            running.callback(tasks[-1].kill)
        server, _, chief = (task.communicate(timeout=300)[0] for task in tasks)
    assert [task.returncode for task in tasks] == [0, 0, 0]
    assert server == "served 468 updates\n" and accuracy(chief) > 0.78


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_an_asynchronous_job_outlives_a_worker(fate):
    flags, impatient = ["--max-losses", "1"], {"HALAY_PEER_TIMEOUT": "4"}
    upset = f"os.kill(os.getpid(), {fate:d})"
    job = launch_code(3, UPSET, "asynchronous", upset, flags=flags, env=impatient)
    assert "Report(updates=3, lost=[1])" in job.stdout and "trained [3. 3. 3.]" in job.stdout


def test_the_others_hear_a_workers_exception():
    job = launch_code(3, UPSET, "synchronous", "1 / 0", status=1)
    assert re.search(r"HalayError: rank 1 \S+ gave up: ZeroDivisionError", job.stderr), job.stderr


def test_ctrl_c_ends_a_wait_for_the_other_workers():
    code = """
        import signal, halay.numpy as hvd, halay.ps, numpy as np

        with halay.ps.start([np.zeros(1, np.float32)], 1.0) as worker:
            if worker.index == 0:
                signal.signal(signal.SIGALRM, signal.default_int_handler)
                signal.setitimer(signal.ITIMER_REAL, 0.3)
                worker.step([np.ones(1)])
            hvd.barrier()
    """
    job = launch_code(2, code, status=None)
    assert job.returncode != 0 and "KeyboardInterrupt" in job.stderr
