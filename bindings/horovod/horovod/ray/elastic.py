"""`halay.ray.ElasticRayExecutor`, under Horovod's name."""

from halay.ray import ElasticRayExecutor

__all__ = ["ElasticRayExecutor"]
