"""Batch normalisation over the batches of all ranks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.modules.batchnorm import _BatchNorm

from halay._basics import Sum, rank, size
from halay._process_sets import global_process_set
from halay.exceptions import HalayError
from halay.torch._names import digest, wire_names
from halay.torch._tensors import TENSORS


class SyncBatchNorm(_BatchNorm):
    """A `torch.nn.BatchNorm1d`, `2d` or `3d` that trains on the statistics of all ranks' batches.

    The batches may differ in size, or be empty. The layer makes one allreduce in each direction,
    and has no second derivative.

    All ranks must run the same layers in the same order. Ranks that are in different layers get an
    error if those layers differ in size, or if their weights belong to a `DistributedOptimizer`.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2 or input.shape[1] != self.num_features:
            raise ValueError(
                f"expected an input of shape [batch, {self.num_features}, ...], "
                f"and got {list(input.shape)}"
            )

    def forward(self, input: Tensor) -> Tensor:
        """Normalises `input`. In training mode this is a collective call."""
        if not self.training or size() == 1:
            return super().forward(input)
        self._check_input_dim(input)
        names = wire_names(global_process_set).of
        layer = "" if self.weight is None else names.get(self.weight, "")
        with torch.no_grad():
            count, mean, variance = _statistics(input, layer)
            if self.track_running_stats:
                self._track(count, mean, variance * count / (count - 1).clamp(min=1))
            inverse_deviation = (variance + self.eps).rsqrt()
        statistics = mean, inverse_deviation, count.clamp(min=1)
        return _Normalize.apply(input, self.weight, self.bias, *statistics, layer)

    def _track(self, count: Tensor, mean: Tensor, variance: Tensor) -> None:
        self.num_batches_tracked.add_(1)
        share = 1 / float(self.num_batches_tracked) if self.momentum is None else self.momentum
        for running, new in ((self.running_mean, mean), (self.running_var, variance)):
            running.copy_(running.double().lerp(new, share * count.sign()))


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor,
        inverse_deviation: Tensor,
        count: Tensor,
        layer: str,
    ) -> Tensor:
        ctx.layer = layer
        scale = inverse_deviation if weight is None else inverse_deviation * weight
        ctx.save_for_backward(input, mean, inverse_deviation, scale, count)
        output = (input - _by_channel(mean, input)).mul_(_by_channel(scale, input))
        if bias is not None:
            output += _by_channel(bias, input)
        return output.to(input.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        input, mean, inverse_deviation, scale, count = ctx.saved_tensors
        normal = (input - _by_channel(mean, input)).mul_(_by_channel(inverse_deviation, input))
        of_bias = gradient.sum(_across(input), dtype=normal.dtype)
        of_weight = (gradient * normal).sum(_across(input))
        of_input = None
        if ctx.needs_input_grad[0]:
            shift, tilt = _sum([of_bias, of_weight], "sync_batch_norm.backward", ctx.layer) / count
            of_input = normal.mul_(_by_channel(-tilt, input)).add_(gradient)
            of_input.sub_(_by_channel(shift, input)).mul_(_by_channel(scale, input))
        needs = ctx.needs_input_grad
        wanted = (of_input, of_weight if needs[1] else None, of_bias if needs[2] else None)
        return *wanted, None, None, None, None


def _statistics(input: Tensor, layer: str) -> tuple[Tensor, Tensor, Tensor]:
    """Each channel's count, mean and variance over all ranks, in float64.

    They travel as sums, so a rank that has joined simply adds nothing.
    """
    count = input.numel() // input.shape[1]
    if count:
        moments = torch.var_mean(input.to(_working_type(input)), _across(input), correction=0)
        variance, mean = (moment.double() for moment in moments)
    else:
        variance = mean = input.new_zeros(input.shape[1], dtype=torch.float64)
    parts = [torch.full_like(mean, count), count * mean, count * (variance + mean.square())]
    total, values, squares = _sum(parts, "sync_batch_norm", layer)
    divisor = total.clamp(min=1)
    mean = values / divisor
    return total, mean, (squares / divisor - mean.square()).clamp(min=0)


def _sum(rows: list[Tensor], name: str, layer: str) -> Tensor:
    """`layer` is the name that an optimizer has given the layer's weight, if one has."""
    table = torch.stack(rows)
    # With no rows, this carries only its shape, so ranks that are in different layers disagree.
    tensors = [table, table.new_empty((0, digest(layer) % 2**31))]
    try:
        TENSORS.allreduce(tensors, name, Sum, (1.0, 1.0), global_process_set, in_place=True).wait()
    except HalayError as error:
        if error.kind == "Mismatch":
            which = repr(layer) if layer else f"{table.shape[1]} features"
            hint = f"rank {rank()} is in the SyncBatchNorm of {which}, and all must be in the same"
            error.args = (f"{error}; {hint}",)
        raise
    return table


def _across(input: Tensor) -> list[int]:
    return [0, *range(2, input.dim())]


def _working_type(input: Tensor) -> torch.dtype:
    return torch.promote_types(input.dtype, torch.float32)


def _by_channel(vector: Tensor, input: Tensor) -> Tensor:
    return vector.to(_working_type(input)).view(-1, *[1] * (input.dim() - 2))
