"""Callbacks for `fit`. All ranks take the same ones, except those that save or print."""

from __future__ import annotations

import os

from halay._process_sets import global_process_set
from halay.keras._agreement import mean_metrics
from halay.keras._broadcast import BroadcastGlobalVariablesCallback
from halay.keras._learning_rates import (
    LearningRateScheduleCallback,
    LearningRateWarmupCallback,
    Logs,
)
from halay.keras._library import keras

__all__ = [
    "BestModelCheckpoint",
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]


class MetricAverageCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """At the end of an epoch, replaces each metric with its mean over the ranks that have it.

    Put it before the callbacks that are to see the means.
    """

    def __init__(self, device: str = "") -> None:
        super().__init__()

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        """Averages the metrics in `logs`."""
        logs = {} if logs is None else logs
        means = mean_metrics(global_process_set, logs)
        logs.update({name: mean for name, mean in means.items() if name in logs})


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
        path = os.fspath(filepath or stand_in)
        super().__init__(path, monitor, verbose, True, save_weights_only, mode, save_freq)
        self.filepath = None if filepath is None else os.fspath(filepath)

    def on_train_begin(self, logs: Logs | None = None) -> None:
        """Raises ValueError if `filepath` has not been set."""
        if self.filepath is None:
            raise ValueError("BestModelCheckpoint has nowhere to save; set its filepath")
        super().on_train_begin(logs)
