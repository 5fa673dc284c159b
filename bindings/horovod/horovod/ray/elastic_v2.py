"""`halay.ray.RayHostDiscovery`, under Horovod's name."""

from halay.ray import RayHostDiscovery

__all__ = ["RayHostDiscovery"]
