"""Callbacks that set the learning rate."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from halay._basics import rank, size
from halay.keras._backend import backend, ops
from halay.keras._library import keras

Logs = dict[str, Any]


class LearningRateScheduleCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """From `start_epoch` and before `end_epoch`, sets the rate to `initial_lr * multiplier(epoch)`.

    If `multiplier` is a number, the rate is multiplied by it once for each epoch since
    `start_epoch`. With `staircase=False`, the epoch has a fraction, and the rate changes with each
    batch. `momentum_correction` scales the velocities of SGD and RMSprop along with the rate, so
    that a change takes effect at once.
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: int | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        if initial_lr is None:
            raise ValueError("initial_lr is None; give the rate that the schedule multiplies")
        self.initial_lr, self.multiplier = initial_lr, multiplier
        self.start_epoch, self.end_epoch = start_epoch, end_epoch
        self.staircase, self.momentum_correction = staircase, momentum_correction
        self.steps_per_epoch = steps_per_epoch
        self.current_epoch = 0

    def on_train_begin(self, logs: Logs | None = None) -> None:
        """Finds the number of steps in an epoch."""
        self._steps = self.steps_per_epoch or self.params.get("steps")
        if not self.staircase and not self._steps:
            raise ValueError(
                f"the length of an epoch is unknown; give steps_per_epoch to {type(self).__name__}"
            )

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        """Notes which epoch this is."""
        self.current_epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        """Sets the learning rate for this batch."""
        epoch = self.current_epoch
        if epoch < self.start_epoch or (self.end_epoch is not None and epoch >= self.end_epoch):
            return
        if not self.staircase:
            self._set_rate(epoch + batch / self._steps)
        elif batch == 0:
            self._set_rate(epoch)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        """Adds the learning rate to the logs, as `lr`."""
        if logs is not None:
            logs["lr"] = self._rate()

    def _rate(self) -> float:
        return float(ops.convert_to_numpy(self.model.optimizer.learning_rate))

    def _set_rate(self, epoch: float) -> None:
        multiplier, optimizer, old = self.multiplier, self.model.optimizer, self._rate()
        since = epoch - self.start_epoch
        new = self.initial_lr * (multiplier(epoch) if callable(multiplier) else multiplier**since)
        optimizer.learning_rate = new
        if self.momentum_correction and old not in (0, self._rate()):
            # The coefficient of momentum is a constant in a traced step, so the velocities change.
            for velocity in backend.velocities(getattr(optimizer, "inner_optimizer", optimizer)):
                velocity.assign(velocity * (new / old))


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the rate from `initial_lr / size()` to `initial_lr`, batch by batch.

    It reaches the full rate at the end of `warmup_epochs`.
    """

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: int = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        def multiplier(epoch: float) -> float:
            # Counting the present batch makes the last one reach the full rate.
            done: float = min(1, (epoch + 1 / self._steps) / warmup_epochs)
            return done + (1 - done) / size()

        super().__init__(
            initial_lr, multiplier, 0, warmup_epochs, False, momentum_correction, steps_per_epoch
        )
        self.verbose = verbose

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        """Sets the full rate after the last epoch of the warm-up, and logs the rate."""
        if epoch + 1 == self.end_epoch:
            # The last batch had no call of its own under `steps_per_execution`, or never came.
            self._set_rate(epoch + 1)
        super().on_epoch_end(epoch, logs)
        if self.verbose and epoch + 1 == self.end_epoch and rank() == 0:
            print(f"\nEpoch {epoch + 1}: the learning rate has warmed up to {self._rate():g}.")
