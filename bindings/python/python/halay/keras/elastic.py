"""Training with `fit` that goes on when ranks are lost, and takes in new ones.

List the callbacks in this order: `UpdateEpochStateCallback`, `UpdateBatchStateCallback`,
`CommitStateCallback`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

from halay._weights import KerasState
from halay.elastic import ObjectState, State
from halay.keras._backend import backend
from halay.keras._learning_rates import Logs
from halay.keras._library import keras

__all__ = [
    "CommitStateCallback",
    "KerasState",
    "ObjectState",
    "State",
    "UpdateBatchStateCallback",
    "UpdateEpochStateCallback",
    "run",
]

Result = TypeVar("Result")


def run(func: Callable[..., Result]) -> Callable[..., Result]:
    """Wraps `func(state, ...)`, so that it starts again from the last commit when a rank is lost.

    This is `halay.elastic.run` for the back end in use.
    """
    return cast(Callable[..., Result], backend.run(func))


class CommitStateCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Commits `state` every `batches_per_commit` batches, and after each epoch.

    List it after the callbacks that update the state.
    """

    def __init__(self, state: State, batches_per_commit: int = 1) -> None:
        super().__init__()
        if batches_per_commit < 1:
            raise ValueError(f"batches_per_commit is {batches_per_commit}; give 1 or more")
        self.state, self.batches_per_commit = state, batches_per_commit
        self._batches = 0

    def on_train_begin(self, logs: Logs | None = None) -> None:
        """Starts counting batches from 0."""
        self._batches = 0

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        """Commits if a commit is due, unless this was the epoch's last batch."""
        before = self._batches
        self._batches += int(self.model.steps_per_execution)
        is_due = self._batches // self.batches_per_commit > before // self.batches_per_commit
        # Keras cannot resume an epoch with no batch left, so its own commit is the next.
        steps = self.params.get("steps")
        is_last = steps and getattr(self.state, "batch", 0) >= steps
        if is_due and not is_last:
            self.state.commit()

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        """Commits the state."""
        self.state.commit()


class UpdateBatchStateCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Counts an epoch's finished batches in `state.batch`, and so shortens a resumed epoch."""

    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state = state
        self._done_before, self._has_cut_epoch = 0, False

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        """Notes how many of this epoch's batches were finished earlier."""
        self._done_before, self._has_cut_epoch = self.state.batch, False

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        """Updates `state.batch`, and ends a resumed epoch once it is complete."""
        self.state.batch = self._done_before + batch + 1
        steps = self.params.get("steps")
        is_over = self._done_before and steps and self.state.batch >= steps
        if is_over and not self.model.stop_training:
            # Keras has no other way to end an epoch, and looks again before it ends `fit`.
            self.model.stop_training = self._has_cut_epoch = True

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        """Sets `state.batch` to 0."""
        self.state.batch = 0
        if self._has_cut_epoch:
            self.model.stop_training = False


class UpdateEpochStateCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Counts the finished epochs in `state.epoch`, across all calls of `fit`."""

    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state = state

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        """Adds 1 to `state.epoch`."""
        self.state.epoch += 1
