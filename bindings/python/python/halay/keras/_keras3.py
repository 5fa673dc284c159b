"""What the back ends of Keras 3 have in common, and Keras 2 does in another way."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
from keras import ops
from keras.tree import flatten

from halay._objects import broadcast_object

__all__ = [
    "OPTIMIZERS",
    "amend_loss_scaling",
    "batch_norm_axes",
    "build_optimizer",
    "flatten",
    "hidden_settings",
    "intercept",
    "learning_rate_slot",
    "name_of",
    "ops",
    "resume_like",
    "state_for",
    "state_of",
    "velocities",
    "weights_of",
    "with_state",
]

OPTIMIZERS = (keras.optimizers.Optimizer,)


class Execution:
    """One call of `train_function`, whose data is fetched first. With none, StopIteration."""

    def __init__(self, model: Any, train_function: Any, data: Iterable[Any]) -> None:
        self._model, self._train_function = model, train_function
        self._data: Any = data
        self.batches: int | None = None
        # Only Keras's own function is known to take a list of batches.
        if type(model).make_train_function is keras.Model.make_train_function:
            self._data = list(itertools.islice(data, model.steps_per_execution))
            if not self._data:
                raise StopIteration
            self.batches = len(self._data)

    def build(self) -> None:
        """Makes the variables that the first step would make. Except on TensorFlow, `fit` has."""

    def run(self) -> Any:
        return self._train_function(self._data)


def resume_like(model: Any, root_rank: int) -> None:
    """`BackupAndRestore` has chosen where `fit` starts, perhaps on one rank alone."""
    model._initial_epoch = broadcast_object(model._initial_epoch, root_rank)


def weights_of(model: Any, kind: str = "weights") -> list[Any]:
    """Those that exist so far. `kind` may also be "trainable_weights"."""
    return list(getattr(model, kind))


def name_of(variable: Any) -> str:
    return str(variable.path)


def new_variable(shape: Any, dtype: Any) -> Any:
    """Zeros that belong to no model or optimizer."""
    return keras.Variable("zeros", tuple(shape), dtype, trainable=False, autocast=False)


def batch_norm_axes(layer: Any, mask: Any) -> tuple[Any, Any]:
    """From the arguments of `_moments`, the axes that it reduces and the mask."""
    return layer._reduction_axes, mask


def intercept(optimizer: Any, step: Any, as_written: Callable[[Any], Any]) -> None:
    """Sends the optimizer's gradients through `step`."""
    update = functools.partial(type(optimizer).apply, optimizer)

    def apply(grads: Sequence[Any], trainable_variables: Any = None) -> None:
        gradients, is_given = list(grads), trainable_variables is not None
        variables = list(trainable_variables if is_given else optimizer._trainable_variables)
        if not gradients or len(gradients) != len(variables):
            # Keras has nothing to do, or says what is wrong.
            update(gradients, trainable_variables)
        else:
            step.apply(gradients, variables, update)

    vars(optimizer)["apply"] = as_written(apply)


def amend_loss_scaling(on_all_ranks: Callable[..., Any], as_written: Callable[[Any], Any]) -> None:
    """Has a step count as finite only if `on_all_ranks(optimizer, is_finite)` says so."""
    wrapper = keras.optimizers.LossScaleOptimizer
    own = wrapper.check_finite

    def check_finite(optimizer: Any, grads: Any) -> Any:
        return on_all_ranks(optimizer, own(optimizer, grads))

    wrapper.check_finite = as_written(check_finite)


def build_optimizer(optimizer: Any, variables: Sequence[Any]) -> None:
    if not optimizer.built:
        optimizer.build(variables)


def with_state(fresh: Any, source: Any) -> Any:
    """An optimizer like `fresh`, with a copy of the state of `source`."""
    if source.built:
        fresh.build(list(source._trainable_variables))
        for variable, value in zip(fresh.variables, source.variables):
            variable.assign(ops.copy(value))
    return fresh


def state_of(optimizer: Any, weights: Sequence[Any]) -> list[Any]:
    """All its variables, in an order that is the same on all ranks."""
    return list(optimizer.variables)


def state_for(optimizer: Any, weight: Any) -> list[Any]:
    """The variables that it keeps for one weight, after which it names them."""
    prefix = f"{weight.path.replace('/', '_')}_"
    return [each for each in optimizer.variables if each.name.startswith(prefix)]


def learning_rate_slot(optimizer: Any) -> tuple[dict[str, Any], str]:
    """Where it keeps its variable or schedule."""
    return vars(optimizer), "_learning_rate"


def hidden_settings(optimizer: Any, weights: Sequence[Any]) -> dict[str, object]:
    """Those that are neither variables nor public attributes."""
    if not (optimizer.built and optimizer.weight_decay):
        return {}
    decays = map(optimizer._use_weight_decay, optimizer._trainable_variables)
    return {"exclude_from_weight_decay": [n for n, does in enumerate(decays) if not does]}


def velocities(optimizer: Any) -> list[Any]:
    """The sums of earlier steps, in the optimizers that fold the rate into them."""
    if not optimizer.built:
        return []
    if isinstance(optimizer, keras.optimizers.SGD):
        return [each for each in optimizer.momentums if each is not None]
    if isinstance(optimizer, keras.optimizers.RMSprop):
        return [each for each in optimizer._momentums if each is not None]
    return []
