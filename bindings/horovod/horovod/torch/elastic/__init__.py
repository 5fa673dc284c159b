"""`halay.torch.elastic`, under Horovod's name."""

from halay.torch.elastic import *  # noqa: F403
from horovod.torch.elastic import sampler as sampler
from horovod.torch.elastic import state as state
