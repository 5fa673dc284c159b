"""`halay.ray.ray_logger`, under Horovod's name."""

from halay.ray.ray_logger import log

__all__ = ["log"]
