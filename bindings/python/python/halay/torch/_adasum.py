"""Adasum, under which ranks combine their steps and not their gradients."""

from __future__ import annotations

from typing import Callable, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halay._basics import Adasum, Max
from halay._compression import codec_of
from halay._native import Handle
from halay._process_sets import channel_of
from halay.torch._gradients import Options
from halay.torch._names import wire_names
from halay.torch._tensors import TENSORS, wait_for_all

Result = TypeVar("Result")


def combine_steps(parameters: list[Tensor], step: Callable[[], Result], options: Options) -> Result:
    """Takes this rank's own `step`, and then replaces it with the Adasum of all ranks' steps."""
    names = wire_names(options.process_set)
    prints = np.array(names.fingerprints(options.process_set, True), np.int64)
    starts = {p: p.detach().clone() for p in parameters if p.requires_grad}
    result, (compression, codec) = step(), codec_of(options.compression)

    def start(parameter: Tensor, before: Tensor) -> Callable[[], None]:
        delta, context = compression.compress(parameter - before)
        operation = TENSORS.allreduce(
            [delta],
            names.of[parameter],
            Adasum,
            (1.0, 1.0),
            options.process_set,
            in_place=True,
            codec=codec,
        )

        def land() -> None:
            operation.wait()
            torch.add(before, compression.decompress(delta, context), out=parameter)

        return land

    with torch.no_grad():
        comparing = _start_maximum(prints, "optimizer.fingerprints", options)
        landings = [start(parameter, before) for parameter, before in starts.items()]
        wait_for_all([comparing.wait, *landings])
    names.check(options.process_set, prints.tolist())
    return result


def share_overflow(parameters: list[Tensor], options: Options) -> bool:
    """If any rank's gradients are not finite, makes all so, and a loss scaler skips on each."""
    has_overflowed = np.array([not are_finite(parameters)], np.int64)
    _start_maximum(has_overflowed, "optimizer.overflow", options).wait()
    if has_overflowed[0]:
        for value in _values(parameters):
            value.fill_(torch.inf)
    return bool(has_overflowed[0])


def are_finite(parameters: list[Tensor]) -> bool:
    return all(value.isfinite().all() for value in _values(parameters))


def _values(parameters: list[Tensor]) -> list[Tensor]:
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    return [gradient._values() if gradient.is_sparse else gradient for gradient in gradients]


def _start_maximum(numbers: NDArray[np.int64], name: str, options: Options) -> Handle:
    return channel_of(options.process_set).group.allreduce(name, [numbers], None, Max)
