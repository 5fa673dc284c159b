"""`halay.keras.callbacks`, under Horovod's name."""

from halay.keras.callbacks import *  # noqa: F403
