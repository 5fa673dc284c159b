"""The parts of elastic training that need no framework."""

from halay.elastic import ObjectState, State

__all__ = ["ObjectState", "State"]
