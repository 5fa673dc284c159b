"""`halay.keras`, under the name that scripts for `tf.keras` expect."""

from halay import keras as _keras
from halay.keras import *  # noqa: F403

__all__ = _keras.__all__
