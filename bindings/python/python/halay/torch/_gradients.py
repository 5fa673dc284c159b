"""One parameter's gradient through a step, and the calls that reduce gradients."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any, Callable

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from halay._compression import Compressor, codec_of
from halay._eager import Scales
from halay._process_sets import ProcessSet
from halay.torch._names import digest
from halay.torch._sparse import start_sparse
from halay.torch._tensors import TENSORS

# The layout of a gradient is its number of sparse dimensions, or one of these. The ranks take the
# greatest, so that a rank with no gradient follows the others, and dense beats sparse.
ABSENT, DENSE = 0, 255


@dataclass
class Options:
    """How an optimizer reduces its gradients."""

    compression: Compressor
    passes_per_step: int
    op: int
    scales: Scales
    sparse_as_dense: bool
    process_set: ProcessSet


class Gradient:
    """What has happened to a parameter's gradient since the last step."""

    def __init__(self, parameter: Tensor, name: str) -> None:
        self.parameter = parameter
        self.rename(name)
        self.passes = 0
        self.is_reduced = False
        # The tensor that a call is reducing. Meanwhile `grad` is None, so nothing can touch it.
        self.in_flight: Tensor | None = None
        # Who last took the reduced value, which must not be summed again for anybody else.
        self.taken_by: object = None
        self._before_pass: Tensor | None = None
        self._has_late_pass = False
        self._late_hook: Any = None
        _note_private(parameter.grad)

    def rename(self, name: str) -> None:
        self.name, self.code = name, digest(name)

    def reset(self) -> None:
        self.passes, self.is_reduced = 0, False
        self.forget_late_pass()

    def forget_late_pass(self) -> None:
        if self._late_hook is not None:
            self._late_hook.remove()
            self._late_hook, self._before_pass, self._has_late_pass = None, None, False

    def layout(self) -> int:
        tensor = self.parameter.grad if self.in_flight is None else self.in_flight
        if tensor is None:
            return ABSENT
        return int(tensor.sparse_dim()) if tensor.is_sparse else DENSE

    def count_pass(self) -> None:
        self.passes += 1
        self.taken_by, self._has_late_pass = None, self._late_hook is not None

    def expect_late_pass(self) -> None:
        """A pass that adds to a reduced gradient must send only what it adds."""
        if self._late_hook is None and self.parameter.requires_grad:
            self._late_hook = self.parameter.register_hook(self._copy_before_pass)

    def prepare(self, layout: int, is_tied: bool) -> tuple[Tensor, Tensor, Tensor | None]:
        """The tensor that will be `grad`, the one to reduce, and what to add to the result."""
        kept = self.parameter.grad
        if kept is None:
            kept = _zeros(self.parameter, layout)
        elif kept.is_sparse:
            kept = kept.to_dense() if layout == DENSE else kept
        elif _is_aliased(kept) or (not self.passes and (is_tied or 0 in kept.stride())):
            kept = kept.clone()
        if not self.is_reduced and self._late_hook is None:
            return kept, kept.clone() if is_tied else kept, None
        if not self._has_late_pass:
            return kept, _zeros(self.parameter, layout), kept.detach()
        reduced, self._before_pass, self._has_late_pass = self._before_pass, None, False
        return kept, kept.clone() if reduced is None else kept.detach() - reduced, reduced

    def _copy_before_pass(self, _: Tensor) -> None:
        if not self._has_late_pass:
            tensor = self.parameter.grad
            self._before_pass = None if tensor is None else tensor.detach().clone()


class Reduction:
    """A call under way, for dense gradients or for a single sparse one."""

    def __init__(
        self, layouts: Mapping[Gradient, int], tied: Container[Gradient], options: Options
    ) -> None:
        self._compression, codec = codec_of(options.compression)
        self._parts = [
            (gradient, *gradient.prepare(layout, gradient in tied))
            for gradient, layout in layouts.items()
        ]
        first, _, sent, _ = self._parts[0]
        self.device = sent.device
        self._is_gathered = sent.is_sparse and not options.sparse_as_dense
        if self._is_gathered:
            self._flight = start_sparse(sent, first.name, options.op, options.process_set)
        else:
            compress: Callable[[Tensor], Any] = self._compression.compress
            self._packed = [compress(_to_dense(sent)) for _, _, sent, _ in self._parts]
            self._flight = TENSORS.allreduce(
                [tensor for tensor, _ in self._packed],
                first.name,
                options.op,
                options.scales,
                options.process_set,
                in_place=True,
                codec=codec,
            )
        for gradient, kept, _, _ in self._parts:
            gradient.in_flight, gradient.parameter.grad = kept, None

    def wait(self) -> None:
        """Puts the results in place. After a failure, the gradients are there but undefined."""
        try:
            outcome = self._flight.wait()
        finally:
            if self._flight.handle.is_done():
                self._put_back()
        if self._is_gathered:
            results = [outcome]
        else:
            results = [self._compression.decompress(*packed) for packed in self._packed]
        for (gradient, kept, _, reduced), result in zip(self._parts, results):
            if kept.is_sparse and not result.is_sparse:
                result = result.to_sparse(kept.sparse_dim())
            if reduced is not None:
                result = result.detach() + reduced
            if kept.is_sparse:
                gradient.parameter.grad = result
            elif result is not kept:
                TENSORS.assign(kept, result)
            gradient.is_reduced, gradient.taken_by = True, None

    def abandon(self) -> None:
        """For a call that the other ranks will never make."""
        for gradient, _, _, _ in self._parts:
            gradient.in_flight = None

    def _put_back(self) -> None:
        for gradient, kept, _, _ in self._parts:
            gradient.in_flight, gradient.parameter.grad = None, kept
            _note_private(kept)


# Old builds for the CPU cannot count a storage's users. There, a gradient is copied unless it is
# known from before the backward pass.
_count_users = getattr(torch._C, "_storage_Use_Count", None)
_private: Any = WeakIdKeyDictionary()


def _note_private(gradient: Tensor | None) -> None:
    if _count_users is None and gradient is not None:
        _private[gradient] = None


def _is_aliased(gradient: Tensor) -> bool:
    """After `x + weight.view(...)`, autograd's gradients of the two are the same memory.

    The rest of the backward pass has yet to read it. A view is the program's own doing.
    """
    if gradient._is_view():
        return False
    if _count_users is None:
        return gradient not in _private
    storage = gradient.untyped_storage()
    # The gradient and `storage` are two of them.
    return bool(_count_users(storage._cdata) > 2)


def _to_dense(gradient: Tensor) -> Tensor:
    return gradient.to_dense() if gradient.is_sparse else gradient


def _zeros(parameter: Tensor, layout: int) -> Tensor:
    if layout in (ABSENT, DENSE):
        return torch.zeros_like(parameter)
    indices = parameter.new_empty((layout, 0), dtype=torch.int64)
    values = parameter.new_empty((0, *parameter.shape[layout:]))
    return torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)
