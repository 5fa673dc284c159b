"""The wrapper that makes any optimizer data-parallel."""

from halay.torch import DistributedOptimizer

__all__ = ["DistributedOptimizer"]
