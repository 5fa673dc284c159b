"""What `compile` and `fit` do by default, and that would break a distributed optimizer.

An optimizer cannot reach its model or its wrapper, so Keras's own methods are amended. For any
other optimizer they do what they did.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from halay._basics import Min
from halay.keras._backend import NAME, backend, framework, ops
from halay.keras._fit import fit
from halay.keras._library import keras
from halay.keras._replica import steps_of
from halay.keras._step import nested_optimizers, step_of


def amend_keras() -> None:
    keras.Model.fit = fit
    backend.amend_loss_scaling(_is_finite_on_all_ranks, backend.as_written)
    # Keras 2 never turns XLA on by itself.
    if NAME == "tensorflow" and hasattr(keras.Model, "_resolve_auto_jit_compile"):
        _keep_xla_off()


def _keep_xla_off() -> None:
    """On a machine with a GPU, Keras would turn on XLA, which cannot compile TensorFlow's calls."""
    own = keras.Model._resolve_auto_jit_compile

    def resolve_auto_jit_compile(model: Any) -> bool:
        return not steps_of(model) and bool(own(model))

    keras.Model._resolve_auto_jit_compile = resolve_auto_jit_compile


def _is_finite_on_all_ranks(wrapper: Any, is_finite: Any, missing: Sequence[int] = ()) -> Any:
    """In mixed precision, a rank whose gradients overflow skips the step. So all must skip it.

    Ranks that lack gradients at different places, which `missing` lists, get a mismatch.
    """
    step = next(filter(None, map(step_of, nested_optimizers(wrapper))), None)
    if step is None or step.exchange.process_set.included() is False:
        return is_finite
    values = [is_finite, *(ops.zeros([place + 1], "bool") for place in missing)]
    return framework.grouped_allreduce(values, op=Min, process_set=step.exchange.process_set)[0]
