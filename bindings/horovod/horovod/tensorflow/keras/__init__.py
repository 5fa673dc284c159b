"""`halay.keras`, under Horovod's name."""

# With Horovod, importing the package makes its modules attributes.
import horovod.tensorflow.keras.callbacks
import horovod.tensorflow.keras.elastic  # noqa: F401
from halay.keras import *  # noqa: F403
