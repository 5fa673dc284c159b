from halay.ray import RayExecutor

__all__ = ["RayExecutor"]
