"""`halay.ray`, under Horovod's name."""

from halay.ray import ElasticRayExecutor, RayExecutor
from horovod.ray import ray_logger

__all__ = ["ElasticRayExecutor", "RayExecutor", "ray_logger"]
