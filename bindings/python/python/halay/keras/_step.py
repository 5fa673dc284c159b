"""What a distributed optimizer does in place of `apply`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from halay._gradients import GradientExchange
from halay.keras._backend import backend, ops
from halay.keras._library import keras

Update = Callable[[Sequence[Any], Sequence[Any]], object]
"""The optimizer's own way to apply gradients to variables."""


class Step:
    """Adds up backward passes, combines the ranks' gradients, and hands them to the optimizer."""

    def __init__(
        self, optimizer: Any, exchange: GradientExchange, passes: int, averages_passes: bool
    ) -> None:
        self.exchange, self._optimizer = exchange, optimizer
        self._passes, self._divisor = passes, passes if averages_passes else 1
        self._clips_globally = any(
            getattr(each, "global_clipnorm", None) for each in nested_optimizers(optimizer)
        )
        # These differ between ranks, so they are no part of the optimizer's state.
        self.count = None if passes == 1 else backend.new_variable((), "int32")
        self._sums: dict[int, Any] = {}

    def apply(self, gradients: Sequence[Any], variables: Sequence[Any], update: Update) -> object:
        """Returns what `update` does, or None if there are several passes."""
        if self.count is None:
            return update(self.combine(gradients, variables), variables)
        self._check_clipping(variables)
        self._accumulate(self.count, gradients, variables, update)
        return None

    def combine(self, gradients: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        self._check_clipping(variables)
        return self.exchange(gradients, variables)

    def settings(self) -> dict[str, object]:
        """The arguments of `DistributedOptimizer` that the ranks' calls do not compare."""
        return {
            "backward_passes_per_step": self._passes,
            "average_aggregated_gradients": self._divisor > 1,
        }

    def has_begun(self) -> bool:
        return int(ops.convert_to_numpy(self._optimizer.iterations)) > 0

    def pending_passes(self) -> int:
        return 0 if self.count is None else int(self.count.numpy())

    def forget_passes(self) -> None:
        """Starts the step afresh."""
        if self.count is not None:
            for variable in (self.count, *self._sums.values()):
                variable.assign(ops.zeros(variable.shape, variable.dtype))
            iterations = self._optimizer.iterations
            iterations.assign(iterations // self._passes * self._passes)

    def _check_clipping(self, variables: Sequence[Any]) -> None:
        if self._clips_globally and any(map(self.exchange.is_local, variables)):
            raise ValueError(
                "global_clipnorm would count each rank's local gradients, and so clip the shared "
                "ones differently on each; use clipnorm or clipvalue"
            )

    def _accumulate(
        self, count: Any, gradients: Sequence[Any], variables: Sequence[Any], update: Update
    ) -> None:
        # A branch of a graph cannot make variables.
        backend.build_optimizer(self._optimizer, variables)
        sums = list(map(self._add, gradients, variables))
        count.assign_add(1)

        def finish() -> None:
            means = [None if total is None else total / self._divisor for total in sums]
            with self._counting_updates():
                update(self.exchange(means, variables), variables)
            self.forget_passes()

        def go_on() -> None:
            self._optimizer.iterations.assign_add(1)

        backend.cond(ops.equal(count + 0, self._passes), finish, go_on)

    @contextmanager
    def _counting_updates(self) -> Iterator[None]:
        """`iterations` counts passes, and so do schedules. Adam and `use_ema` must count updates.

        Keras's own `gradient_accumulation_steps` makes the same distinction.
        """
        optimizer = self._optimizer
        holder, key = backend.learning_rate_slot(optimizer)
        passes, rate = optimizer.iterations + 0, holder.get(key)
        is_schedule = isinstance(rate, keras.optimizers.schedules.LearningRateSchedule)
        if is_schedule:
            holder[key] = _FixedSchedule(rate, passes)
        optimizer.iterations.assign(passes // self._passes)
        try:
            yield
        finally:
            if is_schedule:
                holder[key] = rate
            optimizer.iterations.assign(passes + 1)

    def _add(self, gradient: Any, variable: Any) -> Any:
        """The variable's sum, or None if it has never had a gradient."""
        key = id(self.exchange.identity(variable))
        if gradient is not None:
            if key not in self._sums:
                self._sums[key] = backend.new_variable(variable.shape, variable.dtype)
            self._sums[key].assign_add(backend.dense(gradient))
        return self._sums.get(key)


def step_of(optimizer: object) -> Step | None:
    """None unless the optimizer is distributed."""
    return getattr(optimizer, "_halay_step", None)


def nested_optimizers(optimizer: Any) -> list[Any]:
    """An optimizer, and those within it if it is a `LossScaleOptimizer` or a `MultiOptimizer`."""
    if hasattr(optimizer, "inner_optimizer"):
        return [optimizer, *nested_optimizers(optimizer.inner_optimizer)]
    return [optimizer, *getattr(optimizer, "optimizers", ())]


class _FixedSchedule(keras.optimizers.schedules.LearningRateSchedule):  # type: ignore[misc]
    """A schedule that stays at one step."""

    def __init__(self, schedule: Any, step: Any) -> None:
        self._schedule, self._step = schedule, step

    def __call__(self, step: Any) -> Any:
        return self._schedule(self._step)
