"""`halay.tensorflow.elastic`, under Horovod's name."""

from halay.tensorflow.elastic import *  # noqa: F403
