from halay.ray import RayHostDiscovery

__all__ = ["RayHostDiscovery"]
