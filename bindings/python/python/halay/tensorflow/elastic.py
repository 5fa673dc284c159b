"""Training with TensorFlow that goes on when ranks are lost, and takes in new ones."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from halay._weights import KerasState, VariablesState
from halay.elastic import ObjectState, State, run
from halay.tensorflow._contents import contents_of

__all__ = ["ObjectState", "State", "TensorFlowKerasState", "TensorFlowState", "run"]


class TensorFlowState(VariablesState):
    """The elastic state of some variables. Keyword arguments become attributes.

    In a TF1 graph, `variables` are by default the global ones, and `session` the default session.
    Restoring or syncing drops the backward passes of an unfinished step.
    """

    def __init__(
        self, variables: Iterable[Any] | None = None, session: Any = None, **kwargs: Any
    ) -> None:
        v1 = tf.compat.v1
        self.session = None if tf.executing_eagerly() else session or v1.get_default_session()
        if self.session is None and not tf.executing_eagerly():
            raise ValueError("the variables of a TF1 graph are in a session; give session")
        if variables is None and self.session is None:
            raise ValueError("only a TF1 graph has global variables; give variables")
        self.variables = list(v1.global_variables() if variables is None else variables)
        super().__init__(**kwargs)

    def _variables(self) -> Sequence[Any]:
        return self.variables

    def _read(self) -> list[Any]:
        return super()._read() if self.session is None else list(self.session.run(self.variables))

    def _write(self, values: Sequence[Any]) -> None:
        if self.session is None:
            super()._write(values)
            return
        # Feeding the initializers adds nothing to the graph, which may be finalized.
        initializers = [variable.initializer for variable in self.variables]
        feeds = {each.inputs[1]: value for each, value in zip(initializers, values)}
        resets = [each.initializer for each in contents_of(self.session.graph).accumulators]
        self.session.run([*initializers, *resets], feeds)


class TensorFlowKerasState(KerasState):
    """The same as `halay.keras.elastic.KerasState`. `backend` has no effect."""

    def __init__(
        self, model: Any, optimizer: Any = None, backend: object = None, **kwargs: Any
    ) -> None:
        super().__init__(model, optimizer, **kwargs)
