"""How PyTorch's tensors cross to the extension and back."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Callable

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from halay import _job
from halay._compression import Codec, Compressions
from halay._eager import ON_HOST, Framework, Placement
from halay._native import Output
from halay.exceptions import HalayError
from halay.torch._storage import can_hold, hold
from halay.torch._streams import GpuCall, GpuOutput


class Tensors(Framework[Tensor]):
    """Collectives that autograd does not see."""

    def dense(self, tensor: Tensor, *, to_write: bool = False) -> Tensor:
        if not isinstance(tensor, Tensor):
            raise ValueError(f"expected a tensor, and got {type(tensor).__name__}")
        if tensor.layout is not torch.strided:
            raise ValueError("the tensor is sparse; use sparse_allreduce_async, or to_dense()")
        if tensor.is_contiguous() and not tensor.is_neg() and can_hold():
            return tensor
        return tensor.detach().clone(memory_format=torch.contiguous_format)

    def lend(self, tensor: Tensor) -> object:
        held = hold(tensor.untyped_storage())
        # The DLPack of PyTorch 2.1 has no bools.
        is_bool = tensor.dtype is torch.bool and not tensor.is_cuda
        return tensor.numpy() if is_bool else to_dlpack(tensor), held

    def addresses(self, tensor: Tensor) -> tuple[int, int]:
        last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride()))
        start, elements = tensor.data_ptr(), last + 1 if tensor.numel() else 0
        return start, start + elements * tensor.element_size()

    def empty_like(self, tensor: Tensor) -> Tensor:
        return torch.empty_like(tensor)

    def assign(self, target: Tensor, source: Tensor) -> None:
        target.detach().copy_(source.detach())

    def adopt(self, output: Output | GpuOutput, like: Tensor) -> Tensor:
        tensor = (
            output.tensor if isinstance(output, GpuOutput) else torch.from_numpy(np.asarray(output))
        )
        return tensor if tensor.dtype is like.dtype else tensor.view(like.dtype)

    def counts(self, rows: list[int]) -> Tensor:
        return torch.tensor(rows, dtype=torch.int32, device="cpu")

    def place(self, tensors: Sequence[Tensor]) -> Placement:
        return GpuCall(tensors, self.lend) if tensors and tensors[0].is_cuda else ON_HOST


TENSORS = Tensors()


def alloc(shape: int | Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    """Returns zeros in shared memory, which the ranks of one host reduce in place with no copy.

    Allocating is slow, so keep the tensor. `docs/library.md` says which calls gain from it.
    """
    layout = torch.empty(shape, dtype=dtype, device="meta")
    memory = np.asarray(_job.current().world.alloc(layout.numel() * layout.element_size()))
    if not memory.size:
        return torch.zeros_like(layout, device="cpu")
    return torch.frombuffer(memory, dtype=dtype).view(layout.shape).detach()


def wait_for_all(waits: Iterable[Callable[[], object]]) -> None:
    """Raises the first failure only after the rest have ended, so none still writes to a tensor."""
    first = None
    for wait in waits:
        try:
            wait()
        except HalayError as error:
            first = first or error
    if first is not None:
        raise first


class FP16Compressor:
    """`Compression.fp16`, which casts floating-point tensors to float16 while they travel."""

    _codec: Codec = "fp16", []

    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, Any]:
        """Returns the tensor in float16, and its original type."""
        return (tensor.half() if tensor.is_floating_point() else tensor), tensor.dtype

    @staticmethod
    def decompress(tensor: Tensor, ctx: Any) -> Tensor:
        """Casts the tensor back to the type `ctx`."""
        return tensor.to(ctx)


class Compression(Compressions):
    """The values for a `compression` argument. Its base class has the details."""

    fp16 = FP16Compressor
    """Casts to float16, which has 11 significant bits and no value above 65,504."""
