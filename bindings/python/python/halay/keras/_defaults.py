"""What `compile` and `fit` do by default, and that would break a distributed optimizer.

An optimizer cannot reach its model or its wrapper, so Keras's own methods are amended. For any
other optimizer they do what they did.
"""

from __future__ import annotations

from typing import Any

import keras

from halay._basics import Min
from halay.keras._backend import backend, framework
from halay.keras._fit import fit
from halay.keras._replica import steps_of
from halay.keras._step import nested_optimizers, step_of

_LossScaleOptimizer = keras.optimizers.LossScaleOptimizer
_own_jit_compile = keras.Model._resolve_auto_jit_compile
_own_check_finite = _LossScaleOptimizer.check_finite


def amend_keras() -> None:
    keras.Model._resolve_auto_jit_compile = _resolve_auto_jit_compile
    keras.Model.fit = fit
    _LossScaleOptimizer.check_finite = backend.as_written(_check_finite)


def _resolve_auto_jit_compile(model: Any) -> bool:
    """On a machine with a GPU, Keras would turn on XLA, which cannot compile a collective."""
    return not steps_of(model) and bool(_own_jit_compile(model))


def _check_finite(wrapper: Any, grads: Any) -> Any:
    """In mixed precision, a rank whose gradients overflow skips the step. So all must skip it."""
    is_finite = _own_check_finite(wrapper, grads)
    step = next(filter(None, map(step_of, nested_optimizers(wrapper))), None)
    if step is None or step.exchange.process_set.included() is False:
        return is_finite
    return framework.allreduce(is_finite, op=Min, process_set=step.exchange.process_set)
