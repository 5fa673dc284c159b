"""`halay.tensorflow`, under Horovod's name."""

import halay.tensorflow as _halay

# With Horovod, importing the package makes its modules attributes.
import horovod.tensorflow.compression
import horovod.tensorflow.elastic
import horovod.tensorflow.functions
import horovod.tensorflow.mpi_ops  # noqa: F401
from halay.tensorflow import *  # noqa: F403
from horovod.tensorflow.util import _executing_eagerly as _executing_eagerly

__getattr__ = _halay.__getattr__
