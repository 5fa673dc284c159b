"""The optimizers of Keras 2, new and `legacy`. `_keras3` says what each name is for."""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import tensorflow as tf

from halay.keras._library import keras

__all__ = [
    "OPTIMIZERS",
    "amend_loss_scaling",
    "build_optimizer",
    "hidden_settings",
    "intercept",
    "learning_rate_slot",
    "state_for",
    "state_of",
    "velocities",
    "with_state",
]

_Legacy, _LossScale = keras.optimizers.legacy.Optimizer, keras.mixed_precision.LossScaleOptimizer
OPTIMIZERS = (keras.optimizers.Optimizer, _Legacy)
Pairs = Iterable[tuple[Any, Any]]


class _Methods:
    """As in Horovod, `compute_gradients` combines. `apply_gradients` combines any others."""

    def __init__(self, optimizer: Any, step: Any) -> None:
        self._optimizer, self._step = optimizer, step
        # The graph in which each variable's gradient was combined, until that graph applies it.
        self._combined: dict[Any, Any] = {}

    def compute_gradients(self, loss: Any, var_list: Any, tape: Any = None) -> Pairs:
        optimizer = self._optimizer
        return self._combine(type(optimizer).compute_gradients(optimizer, loss, var_list, tape))

    def legacy_compute_gradients(
        self, loss: Any, var_list: Any, grad_loss: Any = None, tape: Any = None
    ) -> Pairs:
        optimizer = self._optimizer
        if not isinstance(optimizer, _Legacy):
            return self.compute_gradients(loss, var_list, tape)
        own = type(optimizer)._compute_gradients
        return self._combine(own(optimizer, loss, var_list, grad_loss, tape))

    def apply_gradients(self, grads_and_vars: Pairs, *args: Any, **kwargs: Any) -> Any:
        optimizer, pairs = self._optimizer, list(grads_and_vars)

        def update(gradients: Sequence[Any], variables: Sequence[Any]) -> Any:
            own = type(optimizer).apply_gradients
            return own(optimizer, list(zip(gradients, variables)), *args, **kwargs)

        if not pairs:
            return update([], [])
        gradients, variables = map(list, zip(*pairs))
        is_combined = [self._take_combined(variable) for variable in variables]
        if not any(is_combined):
            result = self._step.apply(gradients, variables, update)
            if result is not None:
                return result
            return tf.no_op() if isinstance(optimizer, _Legacy) else optimizer.iterations
        if rest := [pair for pair, is_done in zip(pairs, is_combined) if not is_done]:
            combined = iter(self._step.combine(*zip(*rest)))
            gradients = [g if done else next(combined) for g, done in zip(gradients, is_combined)]
        return update(gradients, variables)

    def _combine(self, grads_and_vars: Pairs) -> Pairs:
        pairs = list(grads_and_vars)
        # Passes are added up, and checked for overflow, before they are combined.
        is_scaled = getattr(self._optimizer, "_is_wrapped_by_loss_scale_optimizer", False)
        if not pairs or is_scaled or self._step.count is not None:
            return pairs
        gradients, variables = zip(*pairs)
        combined = self._step.combine(gradients, variables)
        self._combined.update({variable.ref(): _graph() for variable in variables})
        return list(zip(combined, variables))

    def _take_combined(self, variable: Any) -> bool:
        """Gradients from another function stay combined: each runs again with no new trace."""
        if variable.ref() not in self._combined:
            return False
        if self._combined[variable.ref()] is _graph():
            del self._combined[variable.ref()]
        return True


def _graph() -> Any:
    """The function that is being traced, or None. A branch or a loop is part of its function."""
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    while graph is not None and getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
    return graph


def intercept(optimizer: Any, step: Any, as_written: Callable[[Any], Any]) -> None:
    if not tf.compat.v1.executing_eagerly_outside_functions():
        raise ValueError(
            "a distributed optimizer of Keras needs eager execution; leave that on, or give "
            "halay.tensorflow.DistributedOptimizer one of tf.compat.v1.train"
        )
    methods = _Methods(optimizer, step)
    attributes = vars(optimizer)
    attributes["apply_gradients"] = as_written(methods.apply_gradients)
    if not isinstance(optimizer, _Legacy):
        attributes["compute_gradients"] = as_written(methods.compute_gradients)
    # Horovod's optimizers of both kinds have these two, and scripts use them.
    attributes["_compute_gradients"] = as_written(methods.legacy_compute_gradients)
    attributes["_agg_helper"] = None if step.count is None else SimpleNamespace(counter=step.count)


def amend_loss_scaling(on_all_ranks: Callable[..., Any], as_written: Callable[[Any], Any]) -> None:
    """Keras 2 has no method that decides. So a rank that is to skip the step is given a NaN."""
    module = sys.modules[_LossScale.__module__]

    def amended(own: Any) -> Any:
        @functools.wraps(own)
        def apply_gradients(
            optimizer: Any, grads_and_vars: Pairs, *args: Any, **kwargs: Any
        ) -> Any:
            pairs = list(grads_and_vars)
            present = [n for n, (gradient, _) in enumerate(pairs) if gradient is not None]
            if present and hasattr(optimizer.inner_optimizer, "_halay_step"):
                gradients = [gradient for gradient, _ in pairs]
                is_finite = module._is_all_finite(gradients) if optimizer.dynamic else True
                # Keras drops missing gradients, so the ranks compare here which those are.
                missing = sorted(set(range(len(pairs))).difference(present))
                is_finite = on_all_ranks(optimizer, tf.convert_to_tensor(is_finite), missing)
                gradient, variable = pairs[present[0]]
                pairs[present[0]] = _nan_unless(is_finite, gradient), variable
            return own(optimizer, pairs, *args, **kwargs)

        return as_written(apply_gradients)

    for wrapper in (module.LossScaleOptimizer, module.LossScaleOptimizerV3):
        wrapper.apply_gradients = amended(wrapper.apply_gradients)


def _nan_unless(is_finite: Any, gradient: Any) -> Any:
    factor = tf.cast(tf.where(is_finite, 1.0, float("nan")), gradient.dtype)
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient * factor
    # It may have no rows, so it gets one more if the step is to be skipped.
    count = tf.cast(~is_finite, tf.int32)
    row = tf.fill(tf.concat([[count], tf.shape(gradient.values)[1:]], 0), factor)
    indices = tf.pad(gradient.indices, [[0, count]])
    return tf.IndexedSlices(tf.concat([gradient.values, row], 0), indices, gradient.dense_shape)


def build_optimizer(optimizer: Any, variables: Sequence[Any]) -> None:
    with tf.init_scope():
        if isinstance(optimizer, _Legacy):
            optimizer._create_all_weights(variables)
        else:
            optimizer.build(variables)


def with_state(fresh: Any, source: Any) -> Any:
    """An optimizer does not know its weights, so one that has state cannot be built again."""
    inner = getattr(source, "inner_optimizer", source)
    if not (inner._weights if isinstance(inner, _Legacy) else getattr(inner, "_built", False)):
        return fresh
    # What is copied is the state, and not the strategy or the methods of `intercept`.
    names = ("_distribution_strategy", "_halay_step", "_agg_helper", "register_local_var")
    shared = [vars(each).get(name) for each in (source, inner) for name in names]
    twin = copy.deepcopy(source, {id(each): each for each in shared})
    vars(twin).update({key: vars(fresh)[key] for key in vars(fresh).keys() & {"name", "_name"}})
    return twin


def state_of(optimizer: Any, weights: Sequence[Any]) -> list[Any]:
    """Unlike its `variables`, this has the learning rate and the loss scale, as in Keras 3."""
    if isinstance(optimizer, _LossScale):
        scale = optimizer._loss_scale
        own = [scale.current_loss_scale, scale.counter] if optimizer.dynamic else []
        return own + state_of(optimizer.inner_optimizer, weights)
    if isinstance(optimizer, _Legacy):
        optimizer._create_hypers()
        # A checkpoint makes the slots in another order than a step does.
        slots = [each for weight in weights for each in state_for(optimizer, weight)]
        settings = [value for _, value in sorted(optimizer._hyper.items())]
        found = [optimizer.iterations, *settings, *slots, *optimizer.weights]
    else:
        found = [*optimizer.variables, vars(optimizer).get("_learning_rate")]
    return list({id(each): each for each in found if isinstance(each, tf.Variable)}.values())


def state_for(optimizer: Any, weight: Any) -> list[Any]:
    if isinstance(optimizer, _LossScale):
        return []
    if isinstance(optimizer, _Legacy):
        slots = optimizer._slots.get(weight._unique_id, {})
        return [slot for _, slot in sorted(slots.items())]
    places = vars(optimizer).get("_index_dict", {})
    if weight._unique_id not in places:
        return []
    # Each kind of state is a list with an entry for each weight.
    lists = (value for name, value in vars(optimizer).items() if name != "_variables")
    kinds = (each for each in lists if isinstance(each, list) and len(each) == len(places))
    entries = (kind[places[weight._unique_id]] for kind in kinds)
    return [each for each in entries if isinstance(each, tf.Variable)]


def learning_rate_slot(optimizer: Any) -> tuple[dict[str, Any], str]:
    if isinstance(optimizer, _Legacy):
        return vars(optimizer).get("_hyper", {}), "learning_rate"
    return vars(optimizer), "_learning_rate"


def hidden_settings(optimizer: Any, weights: Sequence[Any]) -> dict[str, object]:
    if isinstance(optimizer, _LossScale):
        names = ("dynamic", "initial_scale", "dynamic_growth_steps")
    elif isinstance(optimizer, _Legacy):
        names = ("clipnorm", "clipvalue", "global_clipnorm")
    elif optimizer.weight_decay:
        decays = map(optimizer._use_weight_decay, weights)
        return {"exclude_from_weight_decay": [n for n, does in enumerate(decays) if not does]}
    else:
        return {}
    return {name: getattr(optimizer, name) for name in names}


def velocities(optimizer: Any) -> list[Any]:
    new, legacy = keras.optimizers, keras.optimizers.legacy
    if isinstance(optimizer, (legacy.SGD, legacy.RMSprop)):
        return [slots["momentum"] for slots in optimizer._slots.values() if "momentum" in slots]
    if isinstance(optimizer, new.SGD):
        return list(getattr(optimizer, "momentums", ()))
    if isinstance(optimizer, new.RMSprop):
        return list(getattr(optimizer, "_momentums", ()))
    return []
