"""What Keras 3 needs on PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import torch

import halay.torch as hvd
from halay._compression import Compressor
from halay._gradients import GradientExchange
from halay._process_sets import channel_of
from halay.elastic import run as run
from halay.keras._keras3 import *  # noqa: F403
from halay.keras._keras3 import Execution as Execution
from halay.keras._keras3 import new_variable as new_variable

as_written, cond = torch.compiler.disable, keras.ops.cond


class Gradients(GradientExchange):
    def identity(self, variable: Any) -> object:
        return getattr(variable, "value", variable)

    def combine(self, gradients: Sequence[Any], compression: Compressor) -> list[Any]:
        # An empty tensor holds the place of a missing gradient, so that ranks which lack different
        # ones get an error, and never add up those of different variables.
        present = [each for each in gradients if each is not None]
        nothing = torch.zeros(0, device=present[0].device if present else None)
        results = hvd.grouped_allreduce(
            [nothing if each is None else dense(each) for each in gradients],
            compression=compression,
            op=self.op,
            prescale_factor=self.scales[0],
            postscale_factor=self.scales[1],
            process_set=self.process_set,
        )
        return [None if each is None else result for each, result in zip(gradients, results)]

    def divide_by_size(self, gradient: Any) -> Any:
        return gradient / channel_of(self.process_set).size


def dense(gradient: torch.Tensor) -> torch.Tensor:
    return gradient.to_dense() if gradient.is_sparse else gradient


def broadcast_variables(variables: Sequence[Any], root_rank: int) -> None:
    hvd.broadcast_parameters([variable.value.data for variable in variables], root_rank)
