"""`halay.ray.RayExecutor`, under Horovod's name."""

from halay.ray import RayExecutor

__all__ = ["RayExecutor"]
