"""Every rank of one job runs these tests, in the same order. They need two ranks or more."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

import halay.numpy as hvd

# With one thread, any collective that held it would stop the graph.
os.environ["TF_NUM_INTEROP_THREADS"] = "1"
hvd.init()
assert hvd.size() > 1, "run these tests under halay run -np 3"


@pytest.fixture
def ends():
    """A process set of the first rank and the last. With two ranks, of the last."""
    process_set = hvd.add_process_set({hvd.size() - 1, 0 if hvd.size() > 2 else 1})
    yield process_set
    hvd.remove_process_set(process_set)


@pytest.fixture
def shared_folder():
    folder = hvd.broadcast_object(tempfile.mkdtemp() if hvd.rank() == 0 else None)
    yield Path(folder)
    hvd.barrier()
    if hvd.rank() == 0:
        shutil.rmtree(folder)
