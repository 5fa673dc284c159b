import pytest

import halay.numpy


@pytest.fixture
def hvd():
    """A world for this test alone."""
    halay.numpy.init()
    yield halay.numpy
    if halay.numpy.is_initialized():
        halay.numpy.barrier()
        halay.numpy.shutdown()
