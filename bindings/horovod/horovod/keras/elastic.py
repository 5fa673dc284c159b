"""`halay.keras.elastic`, under Horovod's name."""

from halay.keras.elastic import *  # noqa: F403
