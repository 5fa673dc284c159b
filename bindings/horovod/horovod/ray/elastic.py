from halay.ray import ElasticRayExecutor

__all__ = ["ElasticRayExecutor"]
