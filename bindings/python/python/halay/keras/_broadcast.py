"""Starting all ranks from one rank's model."""

from __future__ import annotations

from typing import Any

from halay._basics import rank
from halay._objects import allgather_object
from halay._process_sets import global_process_set
from halay.keras._agreement import require_same
from halay.keras._backend import backend
from halay.keras._learning_rates import Logs
from halay.keras._library import keras
from halay.keras._replica import has_local_gradient, shapes_of, shared_variables, steps_of

BUILD_ALIKE = "build and compile the model alike on all ranks, or load the same file on all"


class BroadcastGlobalVariablesCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Gives all ranks the weights and the optimizer's state of `root_rank`, before the first step.

    It does so in each `fit`, and sends the learning rate too. If all ranks have their weights when
    `fit` begins, those are also sent then, so that other callbacks see them.

    `local_variables` are left as each rank has them, and so is the optimizer's state for them. Once
    the other ranks have trained, the same goes for variables whose gradients the optimizer keeps
    local. `device` has no effect.
    """

    def __init__(self, root_rank: int, device: str = "", local_variables: Any = None) -> None:
        super().__init__()
        self.root_rank = root_rank
        self.broadcast_done = False
        self._local: list[Any] = []
        self._keeps_local_gradients = False
        for variable in [] if local_variables is None else backend.flatten(local_variables):
            self.register_local_var(variable)

    def register_local_var(self, var: Any) -> None:
        """Adds a weight to `local_variables`, so that each rank keeps its own."""
        if not hasattr(var, "assign"):
            raise ValueError(f"{var!r} is no variable; give weights of the model")
        self._local.append(var)

    def on_train_begin(self, logs: Logs | None = None) -> None:
        """Broadcasts the weights, if all ranks have built them."""
        # An elastic job starts `fit` again, with ranks that have been here before and new ones.
        self.broadcast_done = False
        self._find_trained_ranks()
        weights = [each for each in backend.weights_of(self.model) if not self._is_local(each)]
        if len(set(allgather_object(len(weights)))) == 1:
            backend.broadcast_variables(weights, self.root_rank)

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        """Broadcasts after the first batch of a training loop that is not `fit`."""
        # `fit` has sent them by now. A loop that calls the callbacks itself has not.
        if not self.broadcast_done:
            self._send()

    def _send(self) -> None:
        self._find_trained_ranks()
        # `model.variables` would add the seeds of dropout, which should differ between ranks.
        variables = shared_variables(self.model, backend.weights_of(self.model), self._is_local)
        require_same(global_process_set, shapes_of(variables), BUILD_ALIKE)
        backend.broadcast_variables(variables, self.root_rank)
        steps = steps_of(self.model)
        if len(set(allgather_object(sum(step.pending_passes() for step in steps)))) > 1:
            for step in steps:
                step.forget_passes()
        self.broadcast_done = True

    def _find_trained_ranks(self) -> None:
        """Weights with local gradients start from the root's, but what a rank has learnt stays."""
        has_trained = any(step.has_begun() for step in steps_of(self.model))
        everyones = allgather_object(has_trained and rank() != self.root_rank)
        self._keeps_local_gradients = any(everyones)

    def _is_local(self, weight: Any) -> bool:
        if self._keeps_local_gradients and has_local_gradient(self.model, weight):
            return True
        return any(each is weight or each is weight.value for each in self._local)
