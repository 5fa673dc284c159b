import os
import socket
import tempfile
from pathlib import Path

import lab
import programs
import pytest

import halay


def pytest_sessionstart():
    if "NETLAB_NAME" not in os.environ or socket.gethostname() != lab.names()[0]:
        pytest.exit("Ray and Spark must stay on the lab's hosts; run scripts/test clusters", 1)


@pytest.fixture(scope="session")
def directory():
    """Ray's sockets need a shorter path than pytest's."""
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


@pytest.fixture(scope="session")
def weights():
    """What `halay run` trains the model to."""
    first, second = halay.run(programs.train, num_proc=2)
    assert first["weights"] == second["weights"] and first["loss"] < 0.1
    return first["weights"]
