"""Optimizers that use the gradients of all ranks."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any

from halay._basics import Average, Sum
from halay._compression import Compressor, NoneCompressor
from halay._gradients import GradientExchange, check_groups, check_passes, weights_of
from halay._process_sets import ProcessSet, global_process_set
from halay.keras._backend import NAME, backend
from halay.keras._library import VERSION, keras
from halay.keras._step import Step, nested_optimizers


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = NoneCompressor,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: int | list[list[Any]] | None = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Returns a copy of a Keras optimizer that averages gradients over the ranks.

    The copy keeps the class and the state of `optimizer`, so a saved model loads without Halay.
    Gradients are combined before the optimizer clips them. Each rank's gradient counts the same,
    however many rows its batch has.

    - `op` is `Average` or `Sum`.
    - `backward_passes_per_step` sums that many passes for each update, or averages them with
      `average_aggregated_gradients=True`. Adam and `use_ema` count updates, while `iterations` and
      schedules count passes. A `MultiOptimizer` refuses this option.
    - The other options are those of `halay.tensorflow.DistributedGradientTape`.

    The copy's `register_local_var(variable)` keeps a variable's gradient on its rank, divided by
    the number of ranks unless `scale_local_gradients=False`. `global_clipnorm` is refused together
    with local variables, since each rank would clip differently.

    **Keras 2.** Both the new optimizers and those of `keras.optimizers.legacy` work. They need
    eager execution; in a TF1 graph, use an optimizer of `tf.compat.v1.train`.

    - `minimize` combines the gradients once.
    - `compute_gradients` and `_compute_gradients` combine them at once, so that you can clip or log
      the result. Under loss scaling or `backward_passes_per_step`, they leave that to
      `apply_gradients`.
    - `apply_gradients` combines each gradient that `compute_gradients` has not just combined. If
      you call `compute_gradients` in a `tf.function` and `apply_gradients` outside it, the
      optimizer takes all later gradients of those variables as combined. So do not also give it
      gradients from a plain tape.
    """
    check_groups(num_groups, groups)
    check_passes(backward_passes_per_step)
    exchange = backend.Gradients(
        compression,
        sparse_as_dense,
        op,
        gradient_predivide_factor,
        process_set,
        scale_local_gradients,
    )
    passes = (backward_passes_per_step, average_aggregated_gradients)
    return distributed_copy(optimizer, name, exchange, *passes)


def PartialDistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = NoneCompressor,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    groups: int | list[list[Any]] | None = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> Any:
    """Returns a `DistributedOptimizer` that keeps the gradients of `local_layers` on their rank."""
    distributed = DistributedOptimizer(
        optimizer,
        name,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        gradient_predivide_factor=gradient_predivide_factor,
        op=op,
        backward_passes_per_step=backward_passes_per_step,
        average_aggregated_gradients=average_aggregated_gradients,
        groups=groups,
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
    )
    for weight in weights_of(local_layers):
        distributed.register_local_var(weight)
    return distributed


def load_model(
    filepath: str | os.PathLike[str],
    custom_optimizers: Iterable[type] | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    compression: Compressor = NoneCompressor,
    legacy_opts: bool = False,
) -> Any:
    """Loads a model, and makes its optimizer distributed, with the state that was saved.

    A saved model lacks `backward_passes_per_step`, `exclude_from_weight_decay` and
    `auto_scale_loss=False`. If you use those, build the model on all ranks and call `load_weights`
    on one instead. For mixed precision, set the global policy before loading.

    In Keras 2, the file says whether its optimizer is a legacy one, whatever `legacy_opts` is. In
    Keras 3, `legacy_opts=True` raises ValueError.
    """
    if legacy_opts and VERSION >= (3,):
        raise ValueError("Keras 3 has no legacy optimizers; leave legacy_opts out")
    objects = {each.__name__: each for each in custom_optimizers or ()}
    model = keras.models.load_model(filepath, {**objects, **(custom_objects or {})})
    if getattr(model, "optimizer", None) is not None:
        exchange = backend.Gradients(compression, False, Average, 1.0, global_process_set, True)
        _distribute(model.optimizer, exchange, 1, False)
        if NAME == "tensorflow":
            model.jit_compile = False
    return model


def distributed_copy(
    optimizer: Any, name: str | None, exchange: GradientExchange, passes: int, averages_passes: bool
) -> Any:
    if not isinstance(optimizer, backend.OPTIMIZERS):
        raise ValueError(
            f"{optimizer!r} is no optimizer of Keras {VERSION[0]}; give one of "
            f"{keras.__name__}.optimizers. For those of tf_keras, set TF_USE_LEGACY_KERAS=1 and "
            "import Halay before keras"
        )
    if exchange.op not in (Average, Sum):
        raise ValueError(f"a Keras optimizer takes op=Average or op=Sum, and op is {exchange.op}")
    accumulates = any(
        getattr(each, "gradient_accumulation_steps", None) for each in nested_optimizers(optimizer)
    )
    if passes > 1 and accumulates:
        raise ValueError("give backward_passes_per_step or gradient_accumulation_steps, not both")
    if passes > 1 and any(hasattr(each, "optimizers") for each in nested_optimizers(optimizer)):
        raise ValueError(
            "a MultiOptimizer takes no backward_passes_per_step; give each of its optimizers "
            "gradient_accumulation_steps"
        )
    copy = _copy(optimizer, name)
    _distribute(copy, exchange, passes, averages_passes)
    return copy


def _copy(optimizer: Any, name: str | None) -> Any:
    config = optimizer.get_config()
    if name and "name" in config:
        config["name"] = name
    copy = type(optimizer).from_config(config)
    # A configuration lacks what `exclude_from_weight_decay` was told.
    for source, target in zip(nested_optimizers(optimizer), nested_optimizers(copy)):
        for attribute, value in vars(source).items():
            if attribute.startswith("_exclude_from_weight_decay"):
                setattr(target, attribute, value)
    return backend.with_state(copy, optimizer)


def _distribute(
    optimizer: Any, exchange: GradientExchange, passes: int, averages_passes: bool
) -> None:
    """The class stays as it is, so a saved model loads where there is no Halay."""
    # `compile` may put loss scaling around a distributed optimizer. The step goes inside it here
    # too, so that a rank which has loaded its model makes the same calls as one which has not.
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    step = Step(inner, exchange, passes, averages_passes)
    backend.intercept(inner, step, backend.as_written)
    vars(inner).update(_halay_step=step)
    for each in (optimizer, inner):
        vars(each).update(register_local_var=exchange.keep_local)
