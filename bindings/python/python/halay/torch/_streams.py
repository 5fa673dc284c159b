"""A call's tensors on a GPU, between PyTorch's streams and its allocator."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halay._eager import Placement
from halay._native import Handle


class GpuOutput(NamedTuple):
    tensor: Tensor
    rows: list[int]


class GpuCall(Placement):
    """It starts after the current stream's work. A wait orders the one that is current then."""

    # That of the latest call. A rank has only one.
    device: torch.device | None = None

    def __init__(self, tensors: Sequence[Tensor], lend: Callable[[Tensor], object]) -> None:
        GpuCall.device = self._device = tensors[0].device
        self._tensors = tensors
        self._stream = torch.cuda.current_stream(self._device)
        self.stream = self._stream.cuda_stream
        self.allocate = self._outputs = _Outputs(tensors, self._stream, lend)

    def track(self, handle: Handle) -> GpuCall:
        self._handle = handle
        return self

    def is_done(self) -> bool:
        return self._handle.is_done()

    def has_finished(self) -> bool:
        return self._handle.has_finished()

    def wait_for(self, seconds: float) -> bool:
        return self._handle.wait_for(seconds)

    def wait(self) -> list[Any]:
        stream = torch.cuda.current_stream(self._device)
        # The allocator would hand a freed tensor to its own stream, which has not waited.
        is_other = stream.cuda_stream != self.stream
        record_use(self._tensors if is_other else (), stream)
        outputs, allocated = self._handle.wait(stream.cuda_stream), self._outputs.tensors
        self._tensors = ()
        if not allocated:
            return outputs
        record_use(allocated.values() if is_other else (), stream)
        return [GpuOutput(allocated[place], output.rows) for place, output in enumerate(outputs)]


class _Outputs:
    """Allocates a call's outputs on any thread. The call refers to it, and so not the reverse."""

    def __init__(
        self, inputs: Sequence[Tensor], stream: Any, lend: Callable[[Tensor], object]
    ) -> None:
        self._types, self._stream, self._lend = [input.dtype for input in inputs], stream, lend
        self.tensors: dict[int, Tensor] = {}

    def __call__(self, place: int, shape: list[int]) -> object:
        with on_stream(self._stream):
            tensor = torch.empty(shape, dtype=self._types[place], device=self._stream.device)
        self.tensors[place] = tensor
        return self._lend(tensor)


@contextlib.contextmanager
def on_stream(stream: Any) -> Iterator[None]:
    """`torch.cuda.stream` alone would end by opening the thread's former GPU, often GPU 0."""
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield


def record_use(tensors: Iterable[Tensor], stream: Any) -> None:
    """Keeps their memory, once freed, until `stream` has done what it then holds."""
    for tensor in tensors:
        for part in (tensor._indices(), tensor._values()) if tensor.is_sparse else (tensor,):
            part.record_stream(stream)
