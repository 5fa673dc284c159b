"""The gradients of collectives. They are Horovod's, which are not all the textbook adjoints."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

import torch
from torch import Tensor

from halay._arguments import split_sizes
from halay._basics import Average, Sum
from halay._compression import Codec
from halay._eager import Operation, Scales
from halay._native import Output
from halay._process_sets import ProcessSet, channel_of
from halay.torch._tensors import Tensors

# From the gradients of a call's results to those of its inputs.
Backward = Callable[[Sequence[Tensor]], Sequence[Tensor]]


class _Link(torch.autograd.Function):
    """Puts the results of a finished call into the graph of its inputs."""

    @staticmethod
    def forward(ctx: Any, backward: Backward, results: list[Tensor], *inputs: Tensor) -> Any:
        ctx.gradients_of = backward
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return None, None, *ctx.gradients_of(gradients)


class Differentiable(Tensors):
    """Collectives that autograd sees. Each backward pass is one too, so it has a gradient."""

    def allreduce(
        self,
        tensors: Sequence[Tensor],
        name: str | None,
        op: int,
        scales: Scales,
        process_set: ProcessSet,
        *,
        in_place: bool,
        codec: Codec = None,
    ) -> Operation:
        def backward(gradients: Sequence[Tensor]) -> Any:
            return self.allreduce(
                gradients, _backward(name), op, scales, process_set, in_place=False, codec=codec
            ).wait()

        tensors = list(tensors)
        operation = super().allreduce(
            tensors, name, op, scales, process_set, in_place=in_place, codec=codec
        )
        return _linked(operation, tensors, backward)

    def broadcast(
        self,
        tensor: Tensor,
        root_rank: int,
        name: str | None,
        process_set: ProcessSet,
        *,
        in_place: bool,
    ) -> Operation:
        def backward(gradients: Sequence[Tensor]) -> Any:
            (mean,) = self._average(gradients, name, process_set)
            channel = channel_of(process_set)
            is_root = channel.root(root_rank) == channel.group.rank
            return [mean if is_root else torch.zeros_like(mean)]

        operation = super().broadcast(tensor, root_rank, name, process_set, in_place=in_place)
        listed = Operation(operation.handle, lambda outputs: [operation.finish(outputs)])
        return _linked(listed, [tensor], backward).only()

    def allgather(
        self, tensors: Sequence[Tensor], name: str | None, process_set: ProcessSet
    ) -> Operation:
        def backward(gradients: Sequence[Tensor]) -> Any:
            means = self._average(gradients, name, process_set)
            rank = channel_of(process_set).group.rank
            return [mean.split(counts)[rank] for mean, counts in zip(means, rows)]

        def finish(outputs: list[Output]) -> Any:
            rows.extend(output.rows for output in outputs)
            return operation.finish(outputs)

        rows: list[list[int]] = []
        tensors = list(tensors)
        operation = super().allgather(tensors, name, process_set)
        return _linked(Operation(operation.handle, finish), tensors, backward)

    def alltoall(
        self, tensor: Tensor, splits: Any, name: str | None, process_set: ProcessSet
    ) -> Operation:
        def finish(outputs: list[Output]) -> Any:
            def backward(gradients: Sequence[Tensor]) -> Any:
                sent, _ = self.alltoall(gradients[0], back, _backward(name), process_set).wait()
                kept = sent.new_zeros((length - len(sent), *sent.shape[1:]))
                return [torch.cat([sent, kept]) if len(kept) else sent]

            received, counts = operation.finish(outputs)
            back, length = split_sizes(counts), len(tensor)
            return _Link.apply(backward, [received], tensor)[0], counts

        operation = super().alltoall(tensor, splits, name, process_set)
        return Operation(operation.handle, finish) if _needs_gradient([tensor]) else operation

    def reducescatter(
        self,
        tensors: Sequence[Tensor],
        name: str | None,
        op: int,
        scales: Scales,
        process_set: ProcessSet,
        codec: Codec = None,
    ) -> Operation:
        def backward(gradients: Sequence[Tensor]) -> Any:
            factor = scales[0] * scales[1] * (channel_of(process_set).size if op == Sum else 1)
            scaled = [gradient * factor for gradient in gradients]
            return self.allgather(scaled, _backward(name), process_set).wait()

        tensors = list(tensors)
        operation = super().reducescatter(tensors, name, op, scales, process_set, codec)
        return _linked(operation, tensors, backward)

    def _average(self, tensors: Sequence[Tensor], name: str | None, process_set: ProcessSet) -> Any:
        # The stand-in gradient of a bool is a bool, which has no average.
        floats = [tensor if tensor.is_floating_point() else tensor.float() for tensor in tensors]
        return self.allreduce(
            floats, _backward(name), Average, (1.0, 1.0), process_set, in_place=False
        ).wait()


def _linked(operation: Operation, inputs: list[Tensor], backward: Backward) -> Operation:
    """For an operation whose result is a list."""
    if not _needs_gradient(inputs):
        return operation
    return Operation(
        operation.handle, lambda got: _Link.apply(backward, operation.finish(got), *inputs)
    )


def _needs_gradient(inputs: list[Tensor]) -> bool:
    return any(tensor.requires_grad for tensor in inputs) and torch.is_grad_enabled()


def _backward(name: str | None) -> str | None:
    return None if name is None else f"{name}.backward"
