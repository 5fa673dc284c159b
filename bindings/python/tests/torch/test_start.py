"""How the back end of torch.distributed meets."""

import socket
import subprocess
import sys
from pathlib import Path

import jobs

HERE = Path(__file__).parent


def test_under_halay_run_only_other_back_ends_open_a_store(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        env = {"SECOND_PORT": str(free.getsockname()[1]), "HOME": str(tmp_path)}
    jobs.launch(3, HERE / "mixed_back_ends.py", env=env)
    assert not (tmp_path / ".halay").exists(), "a group did not get its secret from the launcher"


def test_an_open_store_admits_no_stranger(tmp_path):
    subprocess.run([sys.executable, HERE / "store_strangers.py", tmp_path], check=True, timeout=300)


def test_errors_are_in_pytorchs_words():
    jobs.launch(2, HERE / "failing_groups.py")
