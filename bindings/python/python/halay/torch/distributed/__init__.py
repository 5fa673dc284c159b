"""The `torch.distributed` back end named "halay".

import halay.torch

torch.distributed.init_process_group("halay")
"""

from halay.torch.distributed._start import register
from halay.torch.distributed._world import counters

__all__ = ["counters", "register"]
