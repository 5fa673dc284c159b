"""A `fit` in which all ranks take the same steps from the same state, or raise the same error.

Keras decides on each rank alone when an epoch ends, when to stop, and what the learning rate is.
So one callback goes before the user's and one after them, and the ranks compare those decisions.
"""

from __future__ import annotations

import functools
import inspect
import socket
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from halay._basics import rank
from halay._objects import allgather_object
from halay._process_sets import ProcessSet, channel_of, global_process_set
from halay.keras._agreement import mean_metrics, require_same, require_same_values, vote
from halay.keras._backend import backend
from halay.keras._broadcast import BUILD_ALIKE, BroadcastGlobalVariablesCallback
from halay.keras._learning_rates import Logs
from halay.keras._library import keras
from halay.keras._replica import (
    has_local_gradient,
    learning_rates_of,
    settings_of,
    shapes_of,
    shared_variables,
    steps_of,
)

_SAME_PROGRESS = (
    "give all ranks as many batches (or a steps_per_epoch that all reach), the same initial_epoch "
    "and epochs, and the same callbacks for the learning rate"
)
_SAME_CALLBACKS = "give all ranks the same callbacks, except those that only save or print"
_BROADCAST = "give fit a BroadcastGlobalVariablesCallback"

_own_fit = keras.Model.fit
# For each model, the ranks with which it last took a single step unchecked.
_unchecked: WeakKeyDictionary[Any, object] = WeakKeyDictionary()


@functools.wraps(_own_fit)
def fit(model: Any, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(_own_fit).bind(model, *args, **kwargs)
    given: Any = call.arguments.get("callbacks")
    is_list = isinstance(given, keras.callbacks.CallbackList)
    callbacks = given.callbacks if is_list else backend.flatten(given or [])
    broadcasts = [each for each in callbacks if isinstance(each, BroadcastGlobalVariablesCallback)]
    process_set = _replicas(model, bool(broadcasts))
    if process_set is None and not broadcasts:
        return _own_fit(model, *args, **kwargs)

    epochs = call.arguments.get("epochs", 1)
    steps = _Steps(broadcasts, process_set, call.arguments.get("steps_per_epoch") == epochs == 1)
    amended = [*callbacks, steps]
    if process_set is not None:
        amended = [_Before(callbacks, process_set), *amended, _After(process_set)]
    if is_list:
        # On PyTorch it would otherwise end each batch on another thread.
        given.callbacks, given._async_train = amended, False
        # Keras 2 notes beforehand whether any callback looks at batches.
        given._should_call_train_batch_hooks = True
        for each in amended:
            if each not in callbacks:
                each.set_model(model)
                each.set_params({"epochs": epochs})
    else:
        call.arguments["callbacks"] = amended
    try:
        return _own_fit(*call.args, **call.kwargs)
    finally:
        steps.unwrap()
        if is_list:
            given.callbacks = callbacks


def _replicas(model: Any, has_broadcast: bool) -> ProcessSet | None:
    """The ranks that share the model's gradients, if there are several."""
    sets = {step.exchange.process_set for step in steps_of(model)}
    if not sets and has_broadcast and type(model).train_step is not keras.Model.train_step:
        # Such a step has a distributed tape.
        sets = {global_process_set}
    if len(sets) != 1:
        return None
    (process_set,) = sets
    return process_set if process_set.included() and process_set.size() != 1 else None


def _meet(process_set: ProcessSet, place: str, model: Any) -> None:
    """Checks that all ranks are at the same place. If one is to stop, all are."""
    facts = {"where fit is": place}
    model.stop_training = vote(process_set, facts, _SAME_PROGRESS, bool(model.stop_training))


class _Before(keras.callbacks.Callback):  # type: ignore[misc]
    """Finds ranks that are out of step before the user's callbacks can wait for them."""

    def __init__(self, callbacks: list[Any], process_set: ProcessSet) -> None:
        super().__init__()
        self._callbacks, self._process_set = callbacks, process_set
        self._averages = False

    def on_train_begin(self, logs: Logs | None = None) -> None:
        callbacks, process_set = self._callbacks, self._process_set
        facts = {
            "the root_rank of BroadcastGlobalVariablesCallback": [
                each.root_rank
                for each in callbacks
                if isinstance(each, BroadcastGlobalVariablesCallback)
            ],
            "restore_best_weights": any(
                getattr(each, "restore_best_weights", False) for each in callbacks
            ),
        }
        require_same(process_set, facts, _SAME_CALLBACKS)
        _require_one_writer(process_set, callbacks)
        monitors = any(
            hasattr(each, "monitor") and getattr(each, "save_best_only", True) for each in callbacks
        )
        self._averages = vote(process_set, {}, "", monitors)

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        place = f"at the start of epoch {epoch + 1} of {self.params['epochs']}"
        _meet(self._process_set, place, self.model)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        _meet(self._process_set, f"at the end of epoch {epoch + 1}", self.model)
        if self._averages and logs is not None:
            logs.update(mean_metrics(self._process_set, logs))

    def on_train_end(self, logs: Logs | None = None) -> None:
        _meet(self._process_set, "after the last epoch", self.model)


class _After(keras.callbacks.Callback):  # type: ignore[misc]
    """Stops all ranks when a callback has stopped one."""

    def __init__(self, process_set: ProcessSet) -> None:
        super().__init__()
        self._process_set = process_set

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        _meet(self._process_set, f"after batch {batch + 1}", self.model)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        _meet(self._process_set, f"after epoch {epoch + 1}", self.model)


class _Steps(keras.callbacks.Callback):  # type: ignore[misc]
    """Wraps `train_function`, since no callback knows that a step has data, or can build for it."""

    def __init__(
        self,
        broadcasts: list[BroadcastGlobalVariablesCallback],
        process_set: ProcessSet | None,
        is_single: bool,
    ) -> None:
        super().__init__()
        self._broadcasts, self._process_set = broadcasts, process_set
        self._train_function: Any = None
        self._is_single, self._is_first, self._batch = is_single, True, 0

    def on_train_begin(self, logs: Logs | None = None) -> None:
        model = self.model
        for each in self._broadcasts:
            backend.resume_like(model, each.root_rank)
        self._train_function, model.train_function = model.train_function, self._step

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        self._batch = batch

    def unwrap(self) -> None:
        if self._train_function is not None and self.model.train_function == self._step:
            self.model.train_function = self._train_function

    def _step(self, *arguments: Any) -> Any:
        model, process_set = self.model, self._process_set
        place = f"before batch {self._batch + 1}"
        execution = backend.Execution(model, self._train_function, *arguments)
        if (execution.batches or 1) > 1:
            place += f" to {self._batch + execution.batches}"

        is_first, self._is_first = self._is_first, False
        if is_first:
            if process_set is not None:
                _meet(process_set, place, model)
            execution.build()
            self._make_alike()
        if process_set is None:
            return execution.run()

        facts = {"where fit is": place, "the learning rate": learning_rates_of(model)}
        vote(process_set, facts, _SAME_PROGRESS, False)
        count = len(backend.weights_of(model)) if is_first else 0
        logs = execution.run()
        if is_first and vote(process_set, {}, "", len(backend.weights_of(model)) != count):
            self._require_equal("the first step made it, so call model.build(input_shape) first")
        return logs

    def _make_alike(self) -> None:
        if self._process_set is not None:
            require_same(self._process_set, settings_of(self.model), BUILD_ALIKE)
        for each in self._broadcasts:
            each._send()
        if not self._broadcasts and not self._may_start_unequal():
            self._require_equal(_BROADCAST)

    def _may_start_unequal(self) -> bool:
        """Elastic scripts make their variables by a `fit` of one step, and only then sync them.

        The same ranks may do so once, so that a loop of such calls cannot train apart.
        """
        assert self._process_set is not None
        ranks = channel_of(self._process_set)
        is_allowed = self._is_single and _unchecked.get(self.model) is not ranks
        if vote(self._process_set, {}, "", not is_allowed):
            return False
        _unchecked[self.model] = ranks
        return True

    def _require_equal(self, fix: str) -> None:
        model, process_set = self.model, self._process_set
        assert process_set is not None

        def is_local(weight: Any) -> bool:
            is_listed = any(each._is_local(weight) for each in self._broadcasts)
            return is_listed or has_local_gradient(model, weight)

        # The other weights hold statistics of each rank's own data, or never change.
        variables = shared_variables(
            model, backend.weights_of(model, "trainable_weights"), is_local
        )
        passes = {"the unfinished step's passes": [s.pending_passes() for s in steps_of(model)]}
        require_same(process_set, {**shapes_of(variables), **passes}, fix)
        require_same_values(process_set, variables, fix)


def _require_one_writer(process_set: ProcessSet, callbacks: list[Any]) -> None:
    """Keras writes a checkpoint in place, so two ranks would damage it."""
    paths = [
        each.backup_dir if isinstance(each, keras.callbacks.BackupAndRestore) else each.filepath
        for each in callbacks
        if isinstance(each, (keras.callbacks.BackupAndRestore, keras.callbacks.ModelCheckpoint))
    ]
    own = {(socket.gethostname(), Path(path).resolve()) for path in paths if path}
    writers: dict[tuple[str, Path], int] = {}
    for other, places in allgather_object((rank(), sorted(own)), process_set=process_set):
        for place in places:
            if writers.setdefault(place, other) != other:
                raise ValueError(
                    f"fit: ranks {writers[place]} and {other} would both write {place[1]}; give "
                    "the callback to the rank that broadcasts, or give each rank a path of its own"
                )
