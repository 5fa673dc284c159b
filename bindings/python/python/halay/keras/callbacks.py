"""Callbacks for `fit`. All ranks take the same ones, except those that save or print."""

from __future__ import annotations

import os
from typing import Any

import keras
import numpy as np

from halay._objects import allgather_object
from halay.keras._backend import backend
from halay.keras._learning_rates import (
    LearningRateScheduleCallback,
    LearningRateWarmupCallback,
    Logs,
)

__all__ = [
    "BestModelCheckpoint",
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]


class BroadcastGlobalVariablesCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Gives all ranks the weights and the optimizer's state of `root_rank`.

    That happens after the first batch, which makes any that are missing. If all ranks have their
    weights before it, those are sent then too, so that the first step is a true one.
    """

    def __init__(self, root_rank: int, device: str = "", local_variables: Any = None) -> None:
        super().__init__()
        self.root_rank = root_rank
        self.broadcast_done = False
        self._local: list[Any] = []
        for variable in [] if local_variables is None else keras.tree.flatten(local_variables):
            self.register_local_var(variable)

    def register_local_var(self, var: Any) -> None:
        """Leaves a weight as each rank has it."""
        if not hasattr(var, "assign"):
            raise ValueError(f"{var!r} is no variable; give weights of the model")
        self._local.append(var)

    def on_train_begin(self, logs: Logs | None = None) -> None:
        # An elastic job starts `fit` again, with ranks that have been here before and new ones.
        self.broadcast_done = False
        weights = [each for each in self.model.weights if not self._is_local(each)]
        if len(set(allgather_object(len(weights), "keras.weights"))) == 1:
            backend.broadcast_variables(weights, self.root_rank)

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        if self.broadcast_done:
            return
        # `model.variables` would add the seeds of dropout, which should differ between ranks.
        weights = self.model.weights
        # An optimizer names its state for a weight after that weight.
        local = tuple(f"{each.path.replace('/', '_')}_" for each in filter(self._is_local, weights))
        state = getattr(self.model.optimizer, "variables", [])
        shared = [each for each in weights if not self._is_local(each)]
        shared += [each for each in state if not each.name.startswith(local)]
        backend.broadcast_variables(shared, self.root_rank)
        self.broadcast_done = True

    def _is_local(self, weight: Any) -> bool:
        return any(each is weight or each is weight.value for each in self._local)


class MetricAverageCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """At the end of an epoch, replaces each metric with its mean over the ranks that have it.

    Put it before the callbacks that act on metrics, so that all ranks act alike.
    """

    def __init__(self, device: str = "") -> None:
        super().__init__()

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        logs = {} if logs is None else logs
        arrays = {name: _as_array(value) for name, value in logs.items()}
        own = {name: array for name, array in arrays.items() if array.dtype.kind in "fiu"}
        everyones = allgather_object(own, "keras.metrics")
        for name in sorted(own):
            values = [metrics[name] for metrics in everyones if name in metrics]
            mean = np.mean(values, axis=0, dtype=np.float64)
            logs[name] = mean if mean.ndim else float(mean)


class BestModelCheckpoint(keras.callbacks.ModelCheckpoint):  # type: ignore[misc]
    """A `ModelCheckpoint` that keeps only the best model. Its `filepath` may be set later."""

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: str | int = "epoch",
        filepath: str | os.PathLike[str] | None = None,
    ) -> None:
        stand_in = ".weights.h5" if save_weights_only else ".keras"
        super().__init__(
            filepath or stand_in, monitor, verbose, True, save_weights_only, mode, save_freq
        )
        self.filepath = None if filepath is None else os.fspath(filepath)

    def on_train_begin(self, logs: Logs | None = None) -> None:
        if self.filepath is None:
            raise ValueError("BestModelCheckpoint has nowhere to save; set its filepath")
        super().on_train_begin(logs)


def _as_array(value: Any) -> Any:
    return keras.ops.convert_to_numpy(value) if keras.ops.is_tensor(value) else np.asarray(value)
