"""What Keras 3 needs on JAX, where a step is a function from one state to the next."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
from keras.src.backend.common.stateless_scope import get_stateless_scope
from keras.src.trainers.data_adapters.data_adapter_utils import PartialBatchList

import halay.jax as hvd
from halay._compression import Compressor
from halay._gradients import GradientExchange
from halay._process_sets import channel_of
from halay.keras._keras3 import *  # noqa: F403

dense = jnp.asarray


class Gradients(GradientExchange):
    def identity(self, variable: Any) -> object:
        return variable

    def combine(self, gradients: Sequence[Any], compression: Compressor) -> list[Any]:
        # An empty array holds the place of a missing gradient, so that ranks which lack different
        # ones get an error, and never add up those of different variables.
        results = hvd.grouped_allreduce(
            [jnp.zeros(0) if each is None else each for each in gradients],
            compression=compression,
            op=self.op,
            prescale_factor=self.scales[0],
            postscale_factor=self.scales[1],
            process_set=self.process_set,
        )
        return [None if each is None else result for each, result in zip(gradients, results)]

    def divide_by_size(self, gradient: Any) -> Any:
        return gradient / channel_of(self.process_set).size


class Execution:
    """`fit` has taken the values out of the variables. They go back, to be checked or broadcast."""

    def __init__(self, model: Any, train_function: Any, state: Any, data: Iterator[Any]) -> None:
        self._model, self._train_function = model, train_function
        for variables, values in zip(self._variables(), state):
            for variable, value in zip(variables, values):
                variable._value = value
        # After an error, `fit` must not assign an older state. After this step, it must assign.
        model._jax_state, model._jax_state_synced = None, False
        self._data: Any = data
        self.batches: int | None = None
        if type(model).make_train_function is keras.Model.make_train_function:
            first = next(data)
            self._data = itertools.chain([first], data)
            self.batches = 1 if model.steps_per_execution == 1 else _count_batches(first)

    def build(self) -> None:
        """`fit` has built the model and its optimizer."""

    def run(self) -> Any:
        state = tuple([each.value for each in variables] for variables in self._variables())
        # The step's calls must be over before the next ones, which do not go through JAX.
        return jax.block_until_ready(self._train_function(state, self._data))

    def _variables(self) -> list[list[Any]]:
        model = self._model
        return [
            model.trainable_variables,
            model.non_trainable_variables,
            model.optimizer.variables,
            model.metrics_variables,
        ]


def _count_batches(stacked: Any) -> int:
    return len(stacked if isinstance(stacked, PartialBatchList) else jax.tree.leaves(stacked)[0])


class _Reference:
    """A variable that a compiled step can change, though it is no part of the step's state."""

    def __init__(self, shape: Any, dtype: Any) -> None:
        self.shape, self.dtype = tuple(shape), dtype
        with jax.core.eval_context():
            self._array = jax.new_ref(jnp.zeros(self.shape, dtype))

    @property
    def value(self) -> Any:
        return self._array[...]

    def assign(self, value: Any) -> None:
        self._array[...] = jnp.asarray(value, self.dtype)

    def assign_add(self, value: Any) -> None:
        self.assign(self.value + value)

    def numpy(self) -> Any:
        return jax.device_get(self.value)

    def __add__(self, other: Any) -> Any:
        return self.value + other

    def __truediv__(self, other: Any) -> Any:
        return self.value / other


new_variable = _Reference


def cond(is_true: Any, if_true: Callable[[], None], if_false: Callable[[], None]) -> None:
    """Runs one of two functions that assign to variables, whose values then leave the branch."""
    scope = get_stateless_scope()
    if scope is None:
        (if_true if is_true else if_false)()
        return
    before = scope.state_mapping

    def values_after(branch: Callable[[], None]) -> Any:
        scope.state_mapping = dict(before)
        branch()
        return list(map(scope.state_mapping.get, before))

    after = jax.lax.cond(is_true, lambda: values_after(if_true), lambda: values_after(if_false))
    scope.state_mapping = dict(zip(before, after))


def broadcast_variables(variables: Sequence[Any], root_rank: int) -> None:
    values = hvd.broadcast([variable.value for variable in variables], root_rank)
    for variable, value in zip(variables, jax.block_until_ready(values)):
        variable.assign(value)


def run(func: Callable[..., Any]) -> Callable[..., Any]:
    """A failed step has used up the variables, so `fit` may fail again while it tidies up."""

    @functools.wraps(func)
    def with_causes(*args: Any, **kwargs: Any) -> Any:
        try:
            return func(*args, **kwargs)
        except (RuntimeError, ValueError) as error:
            if "has been deleted" in str(error):
                raise error from error.__context__
            raise

    return hvd.elastic.run(with_causes)


def as_written(function: Any) -> Any:
    """JAX rewrites no Python."""
    return function
