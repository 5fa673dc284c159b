"""`halay.keras`, under Horovod's name."""

# With Horovod, importing the package makes its modules attributes.
import horovod.keras.callbacks
import horovod.keras.elastic  # noqa: F401
from halay.keras import *  # noqa: F403
