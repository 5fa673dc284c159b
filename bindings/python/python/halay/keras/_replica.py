"""The parts of a model and its optimizers that all ranks must have alike."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from halay.keras._backend import backend
from halay.keras._library import keras
from halay.keras._step import Step, nested_optimizers, step_of


def optimizers_of(model: Any) -> list[Any]:
    """That of `compile`, any that the model keeps for its own `train_step`, and those in them."""
    attributes = (value for _, value in sorted(vars(model).items()))
    outer = (each for each in attributes if isinstance(each, backend.OPTIMIZERS))
    return _distinct([inner for each in outer for inner in nested_optimizers(each)])


def steps_of(model: Any) -> list[Step]:
    return [step for step in map(step_of, optimizers_of(model)) if step is not None]


def has_local_gradient(model: Any, weight: Any) -> bool:
    return any(step.exchange.is_local(weight) for step in steps_of(model))


def shared_variables(model: Any, weights: list[Any], is_local: Callable[[Any], bool]) -> list[Any]:
    """Those of `weights` that are not local, and the optimizers' state for all but the local."""
    local = {id(each): each for each in weights if is_local(each)}
    optimizers, everything = optimizers_of(model), backend.weights_of(model)
    state = [each for one in optimizers for each in backend.state_of(one, everything)]
    for optimizer, weight in itertools.product(optimizers, list(local.values())):
        local.update({id(each): each for each in backend.state_for(optimizer, weight)})
    return [each for each in _distinct(weights + state) if id(each) not in local]


def shapes_of(variables: list[Any]) -> dict[str, object]:
    shapes = {f"the shape of variable {n}": tuple(each.shape) for n, each in enumerate(variables)}
    return {"the number of variables in the model and its optimizer": len(variables), **shapes}


def settings_of(model: Any) -> dict[str, object]:
    """What shapes an update and is in no variable, so that no broadcast makes it alike."""
    optimizers = optimizers_of(model)
    settings: dict[str, object] = {"the optimizer": [type(each).__name__ for each in optimizers]}
    for optimizer in optimizers:
        own = _plain_attributes(optimizer)
        schedule = _learning_rate(optimizer)
        if isinstance(schedule, keras.optimizers.schedules.LearningRateSchedule):
            own["learning_rate"] = (type(schedule).__name__, _plain_attributes(schedule))
        own.update(
            backend.hidden_settings(optimizer, backend.weights_of(model, "trainable_weights"))
        )
        step = step_of(optimizer)
        own.update(step.settings() if step else {})
        for name, value in own.items():
            # Two optimizers may be of one class.
            key = f"{type(optimizer).__name__}'s {name}"
            settings[key] = (settings[key], value) if key in settings else value
    return settings


def learning_rates_of(model: Any) -> list[float]:
    """Those that a callback can set."""
    rates = map(_learning_rate, optimizers_of(model))
    return [float(rate.numpy()) for rate in rates if hasattr(rate, "assign")]


def _learning_rate(optimizer: Any) -> Any:
    holder, key = backend.learning_rate_slot(optimizer)
    return holder.get(key)


def _plain_attributes(owner: object) -> dict[str, object]:
    """Numbers, text and lists of them. Unlike `get_config`, this works for any subclass."""
    plain: dict[str, object] = {}
    for name, value in vars(owner).items():
        items = list(value) if isinstance(value, (list, tuple)) else [value]
        is_setting = not name.startswith("_") and name not in ("name", "built", "jit_compile")
        if is_setting and items and all(isinstance(each, (int, float, str)) for each in items):
            plain[name] = items if items[1:] else items[0]
    return plain


def _distinct(items: list[Any]) -> list[Any]:
    return list({id(each): each for each in items}.values())
