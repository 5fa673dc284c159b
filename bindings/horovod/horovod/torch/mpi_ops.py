"""The collectives. Despite the name, they use no MPI."""

from halay.torch import *  # noqa: F403
