"""Elastic state for the variables of TensorFlow, and those of Keras on any back end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from halay._objects import broadcast_object
from halay.elastic import ObjectState


class VariablesState(ObjectState):
    """Variables, of which it keeps copies in host memory, and attributes."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._values = self._read()

    def save(self) -> None:
        """Keeps a copy of the variables and the attributes in host memory."""
        values = self._read()
        super().save()
        self._values = values

    def restore(self) -> None:
        """Sets the variables and the attributes back to that copy, and drops an unfinished step."""
        self._write(self._values)
        super().restore()

    def sync(self) -> None:
        """Gives every rank the variables and the attributes of rank 0."""
        own = self._read()
        values = broadcast_object(own, name="elastic.variables")
        if list(map(np.shape, values)) != list(map(np.shape, own)):
            raise ValueError(
                f"this rank's {len(own)} variables differ from rank 0's {len(values)} in number or "
                "shape; build the model and the optimizer alike on all ranks"
            )
        # The attributes are the last to arrive. Until they have, the commit must stay whole.
        super().sync()
        self._values = values
        self._write(values)

    def _variables(self) -> Sequence[Any]:
        raise NotImplementedError

    def _read(self) -> list[Any]:
        # On PyTorch, `numpy` shares the variable's memory.
        return [np.array(variable.numpy()) for variable in self._variables()]

    def _write(self, values: Sequence[Any]) -> None:
        for variable, value in zip(self._variables(), values):
            variable.assign(value)


class KerasState(VariablesState):
    """The elastic state of a Keras model. Keyword arguments become attributes.

    It holds the weights, the optimizer's variables, the learning rate and the loss scale. The model
    must be built; the state builds the optimizer, which is by default the model's own. Restoring or
    syncing drops the backward passes of an unfinished step.
    """

    def __init__(self, model: Any, optimizer: Any = None, **kwargs: Any) -> None:
        if not model.built:
            raise ValueError("the model has no weights yet; call model.build(input_shape) first")
        compiled = getattr(model, "optimizer", None)
        # `compile` may have wrapped the optimizer in loss scaling, which has state of its own.
        is_compiled = optimizer is None or optimizer is getattr(compiled, "inner_optimizer", None)
        self.model, self.optimizer = model, compiled if is_compiled else optimizer
        # A newcomer needs somewhere to put the state that it is sent.
        if self.optimizer is not None:
            _backend().build_optimizer(self.optimizer, model.trainable_weights)
        super().__init__(**kwargs)

    def _variables(self) -> Sequence[Any]:
        if hasattr(self.model, "jax_state_sync"):
            # During `fit` on JAX, the newest values are not in the variables.
            self.model.jax_state_sync()
        weights = self.model.weights
        return [*weights, *(_backend().state_of(self.optimizer, weights) if self.optimizer else ())]

    def _write(self, values: Sequence[Any]) -> None:
        from halay.keras._step import nested_optimizers, step_of  # which imports this module

        super()._write(values)
        for step in filter(None, map(step_of, nested_optimizers(self.optimizer))):
            step.forget_passes()


def _backend() -> Any:
    from halay.keras._backend import backend  # whose package imports this module

    return backend
