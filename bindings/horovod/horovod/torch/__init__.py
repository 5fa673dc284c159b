"""`halay.torch`, under Horovod's name."""

# With Horovod, importing the package makes its modules attributes.
import horovod.torch.compression
import horovod.torch.elastic
import horovod.torch.functions
import horovod.torch.mpi_ops
import horovod.torch.optimizer
import horovod.torch.sync_batch_norm  # noqa: F401
from halay._basics import *  # noqa: F403  (a type checker does not find these in the next line)
from halay.torch import *  # noqa: F403
