"""The collectives. Despite the name, they use no MPI."""

from halay.tensorflow import *  # noqa: F403
