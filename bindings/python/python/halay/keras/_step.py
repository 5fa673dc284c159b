"""What a distributed optimizer does in place of `apply`."""

from __future__ import annotations

from collections.abc import Sequence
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
        elif self._count is None:
            self._update(gradients, variables)
        else:
            self._accumulate(self._count, gradients, variables)

    def forget_passes(self) -> None:
        """Starts the step afresh."""
        for variable in () if self._count is None else (self._count, *self._sums.values()):
            variable.assign(keras.ops.zeros(variable.shape, variable.dtype))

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
            self._update(means, variables)
            self.forget_passes()

        def go_on() -> None:
            self._optimizer.iterations.assign_add(1)

        keras.ops.cond(keras.ops.equal(count, self._passes), finish, go_on)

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


def _zeros(shape: Any, dtype: Any) -> Any:
    with backend.outside_graph():
        return keras.Variable("zeros", tuple(shape), dtype, trainable=False, autocast=False)
