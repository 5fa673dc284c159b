"""The allreduce of a sparse tensor, which is an allgather of its entries."""

from __future__ import annotations

from typing import Callable

import torch
from torch import Tensor

from halay._basics import Average, Sum
from halay._eager import Operation
from halay._native import Output
from halay._process_sets import ProcessSet, channel_of, global_process_set
from halay.torch._tensors import TENSORS


def sparse_allreduce_async(
    tensor: Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], Tensor]:
    """Starts the Sum or Average of sparse COO tensors, and returns a function that waits for it.

    The result is not coalesced.
    """
    return start_sparse(tensor, name, op, process_set).wait


def start_sparse(tensor: Tensor, name: str | None, op: int, process_set: ProcessSet) -> Operation:
    if not (isinstance(tensor, Tensor) and tensor.is_sparse):
        raise ValueError("sparse_allreduce_async takes a sparse COO tensor; use allreduce")
    if op not in (Sum, Average):
        raise ValueError(f"sparse tensors take Sum or Average, and op is {op}")
    size, tensor = channel_of(process_set).size, tensor.detach()
    indices = tensor._indices()
    # With no rows, this carries only the shape, on which ranks must then agree.
    shape = indices.new_empty((0, *tensor.shape[: tensor.sparse_dim()]))
    operation = TENSORS.allgather([indices.t(), tensor._values(), shape], name, process_set)

    def finish(outputs: list[Output]) -> Tensor:
        all_indices, values, _ = operation.finish(outputs)
        if op == Average:
            values = values.div(size, rounding_mode=None if values.is_floating_point() else "trunc")
        return torch.sparse_coo_tensor(
            all_indices.t().contiguous(), values, tensor.shape, check_invariants=False
        )

    return Operation(operation.handle, finish)
