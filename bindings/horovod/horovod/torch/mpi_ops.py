"""The collectives. Despite the name, they use no MPI."""

from halay._basics import *  # noqa: F403  (a type checker does not find these in the next line)
from halay.torch import *  # noqa: F403
