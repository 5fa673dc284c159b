"""Fast collective communication for data-parallel training.

Import the module of your framework: `halay.torch`, `halay.tensorflow`, `halay.keras` or
`halay.numpy`. Each has Horovod's interface.
"""

from halay._launch import run
from halay._native import __version__
from halay.exceptions import HalayError

__all__ = ["HalayError", "__version__", "run"]
