"""The state of a training in PyTorch, and how each kind of value in it is kept."""

from __future__ import annotations

import copy
from typing import Any, Callable

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from halay._objects import broadcast_object
from halay.elastic import ObjectState
from halay.torch._broadcasts import broadcast_optimizer_state, broadcast_parameters
from halay.torch.elastic.sampler import ElasticSampler

__all__ = [
    "ModelStateHandler",
    "OptimizerStateHandler",
    "SamplerStateHandler",
    "StateHandler",
    "TorchState",
    "get_handler_registry",
    "set_handler_registry",
]


class TorchState(ObjectState):
    """The elastic state of a PyTorch training. Its keyword arguments become its attributes.

    Models, optimizers, schedulers, loss scalers and samplers are kept by their state dicts, and
    restored in place. Any other value is copied, unless you register a `StateHandler` for its type.
    """

    def __init__(self, model: Any = None, optimizer: Any = None, **kwargs: Any) -> None:
        values = {"model": model, "optimizer": optimizer, **kwargs}
        handlers = {name: _handler_for(value) for name, value in values.items()}
        self._handlers = {name: found for name, found in handlers.items() if found is not None}
        vars(self).update({name: values.pop(name) for name in self._handlers})
        super().__init__(**values)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_handlers", ()):
            self._handlers[name].set_value(value)
        super().__setattr__(name, value)

    def save(self) -> None:
        """Keeps a copy of every attribute in memory."""
        for handler in self._handlers.values():
            handler.save()
        super().save()

    def restore(self) -> None:
        """Sets every attribute back to that copy, and clears the optimizers' gradients."""
        for handler in self._handlers.values():
            handler.restore()
        super().restore()

    def sync(self) -> None:
        """Gives every rank the attributes of rank 0."""
        for handler in self._handlers.values():
            handler.sync()
        super().sync()
        # Only now, so that a failure on the way leaves the last commit whole.
        for handler in self._handlers.values():
            handler.save()

    def _holders(self) -> list[Any]:
        return [self, *self._handlers.values()]


class StateHandler:
    """Keeps one value of a `TorchState`. Register a subclass with `set_handler_registry`."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def set_value(self, value: Any) -> None:
        """Takes and saves a new value, when the program assigns to the state's attribute."""
        self.value = value
        self.save()

    def save(self) -> None:
        """Keeps a copy of `self.value` in memory."""
        raise NotImplementedError

    def restore(self) -> None:
        """Sets the value back to the copy that `save` kept."""
        raise NotImplementedError

    def sync(self) -> None:
        """Gives every rank the value of rank 0."""
        raise NotImplementedError


class _StateDictHandler(StateHandler):
    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self.save()

    def save(self) -> None:
        self._saved = copy.deepcopy(self.value.state_dict())

    def restore(self) -> None:
        # An optimizer goes on to train in the very tensors that it is given.
        self.value.load_state_dict(copy.deepcopy(self._saved))

    def sync(self) -> None:
        self.value.load_state_dict(broadcast_object(self.value.state_dict()))


class ModelStateHandler(_StateDictHandler):
    """The handler for a `torch.nn.Module`."""

    def restore(self) -> None:
        """Loads the saved state dict into the model."""
        self.value.load_state_dict(self._saved)

    def sync(self) -> None:
        """Broadcasts the model's state dict from rank 0."""
        broadcast_parameters(self.value.state_dict(), root_rank=0)


class OptimizerStateHandler(_StateDictHandler):
    """The handler for an optimizer."""

    def restore(self) -> None:
        """Loads the saved state dict into the optimizer, and clears its gradients."""
        super().restore()
        # A reduction that failed leaves its gradients undefined.
        self.value.zero_grad()

    def sync(self) -> None:
        """Broadcasts the optimizer's state from rank 0."""
        broadcast_optimizer_state(self.value, root_rank=0)


class SamplerStateHandler(_StateDictHandler):
    """The handler for an `ElasticSampler`."""


class _ScalerStateHandler(_StateDictHandler):
    def restore(self) -> None:
        super().restore()
        # A step that failed never reached `update()`, which would have done this.
        getattr(self.value, "_per_optimizer_states", {}).clear()


Registry = list[tuple[type, Callable[[Any], StateHandler]]]

_registry: Registry = [
    (torch.nn.Module, ModelStateHandler),
    (torch.optim.Optimizer, OptimizerStateHandler),
    (ElasticSampler, SamplerStateHandler),
    (LRScheduler, _StateDictHandler),
    (ReduceLROnPlateau, _StateDictHandler),
    (getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler), _ScalerStateHandler),
]


def get_handler_registry() -> Registry:
    """Returns the pairs of a type and its handler's class. A value gets the first that fits it."""
    return _registry


def set_handler_registry(registry: Registry) -> None:
    """Replaces the pairs of `get_handler_registry`, for states that are made later."""
    global _registry
    _registry = registry


def _handler_for(value: object) -> StateHandler | None:
    return next((make(value) for kind, make in _registry if isinstance(value, kind)), None)
