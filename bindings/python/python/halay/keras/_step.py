"""What a distributed optimizer does in place of `apply`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras

from halay._gradients import GradientExchange
from halay.keras._backend import backend


class Step:
    """Adds up backward passes, combines the ranks' gradients, and hands them to the optimizer."""

    def __init__(
        self, optimizer: Any, exchange: GradientExchange, passes: int, averages_passes: bool
    ) -> None:
        self.exchange, self._optimizer = exchange, optimizer
        self._passes, self._divisor = passes, passes if averages_passes else 1
        self._clips_globally = any(each.global_clipnorm for each in nested_optimizers(optimizer))
        # These differ between ranks, so they are no part of the optimizer's state.
        self._count = None if passes == 1 else _zeros((), "int32")
        self._sums: dict[int, Any] = {}

    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        optimizer, gradients = self._optimizer, list(grads)
        is_given = trainable_variables is not None
        variables = list(trainable_variables if is_given else optimizer._trainable_variables)
        if not gradients or len(gradients) != len(variables):
            # Keras has nothing to do, or says what is wrong.
            type(optimizer).apply(optimizer, gradients, trainable_variables)
        elif self._clips_globally and any(map(self.exchange.is_local, variables)):
            raise ValueError(
                "global_clipnorm would count each rank's local gradients, and so clip the shared "
                "ones differently on each; use clipnorm or clipvalue"
            )
        elif self._count is None:
            self._update(gradients, variables)
        else:
            self._accumulate(self._count, gradients, variables)

    def settings(self) -> dict[str, object]:
        """The arguments of `DistributedOptimizer` that the ranks' calls do not compare."""
        return {
            "backward_passes_per_step": self._passes,
            "average_aggregated_gradients": self._divisor > 1,
        }

    def has_begun(self) -> bool:
        return int(keras.ops.convert_to_numpy(self._optimizer.iterations)) > 0

    def pending_passes(self) -> int:
        return 0 if self._count is None else int(self._count.numpy())

    def forget_passes(self) -> None:
        """Starts the step afresh."""
        if self._count is not None:
            for variable in (self._count, *self._sums.values()):
                variable.assign(keras.ops.zeros(variable.shape, variable.dtype))
            iterations = self._optimizer.iterations
            iterations.assign(iterations // self._passes * self._passes)

    def _update(self, gradients: Sequence[Any], variables: Sequence[Any]) -> None:
        combined = self.exchange(gradients, variables)
        type(self._optimizer).apply(self._optimizer, combined, variables)

    def _accumulate(self, count: Any, gradients: Sequence[Any], variables: Sequence[Any]) -> None:
        # A branch of a graph cannot make variables.
        if not self._optimizer.built:
            self._optimizer.build(variables)
        sums = list(map(self._add, gradients, variables))
        count.assign_add(1)

        def finish() -> None:
            means = [None if total is None else total.value / self._divisor for total in sums]
            with self._counting_updates():
                self._update(means, variables)
            self.forget_passes()

        def go_on() -> None:
            self._optimizer.iterations.assign_add(1)

        keras.ops.cond(keras.ops.equal(count, self._passes), finish, go_on)

    @contextmanager
    def _counting_updates(self) -> Iterator[None]:
        """`iterations` counts passes, and so do schedules. Adam and `use_ema` must count updates.

        Keras's own `gradient_accumulation_steps` makes the same distinction.
        """
        optimizer = self._optimizer
        passes, schedule = optimizer.iterations + 0, optimizer._learning_rate
        if isinstance(schedule, keras.optimizers.schedules.LearningRateSchedule):
            vars(optimizer)["_learning_rate"] = lambda: schedule(passes)
        optimizer.iterations.assign(passes // self._passes)
        try:
            yield
        finally:
            vars(optimizer)["_learning_rate"] = schedule
            optimizer.iterations.assign(passes + 1)

    def _add(self, gradient: Any, variable: Any) -> Any:
        """The variable's sum, or None if it has never had a gradient."""
        key = id(self.exchange.identity(variable))
        if gradient is not None:
            if key not in self._sums:
                self._sums[key] = _zeros(variable.shape, variable.dtype)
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


def _zeros(shape: Any, dtype: Any) -> Any:
    with backend.outside_graph():
        return keras.Variable("zeros", tuple(shape), dtype, trainable=False, autocast=False)
