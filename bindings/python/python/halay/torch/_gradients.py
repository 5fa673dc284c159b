"""Reducing gradients while the backward pass goes on."""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Callable

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from halay._compression import Compressor
from halay._eager import Scales
from halay._process_sets import ProcessSet
from halay.torch._names import wire_names
from halay.torch._sparse import start_sparse
from halay.torch._tensors import TENSORS


@dataclass
class Options:
    """How an optimizer reduces its gradients."""

    compression: Compressor
    passes_per_step: int
    op: int
    scales: Scales
    sparse_as_dense: bool
    process_set: ProcessSet


class Bundle:
    """Parameters whose gradients travel as one call: a single one, or one of `groups`."""

    def __init__(self, parameters: Iterable[Tensor], options: Options) -> None:
        self.parameters = list(parameters)
        self.options = options
        self.reset()

    def reset(self) -> None:
        self._passes: dict[int, int] = {}
        self._ready = 0
        self._landings: list[Callable[[], None]] | None = None
        self._channel = self.options.process_set._channel

    def has_gradients(self) -> bool:
        """Whether a backward pass has come since the last step."""
        self._forget_old_world()
        return bool(self._passes)

    def has_started(self) -> bool:
        self._forget_old_world()
        return self._landings is not None

    def count_pass(self, parameter: Tensor) -> None:
        self._forget_old_world()
        passes = self._passes[id(parameter)] = self._passes.get(id(parameter), 0) + 1
        if passes > self.options.passes_per_step:
            raise AssertionError(
                f"the gradient of {self._name(parameter)!r} was computed more than "
                f"backward_passes_per_step={self.options.passes_per_step} times before step() or "
                "synchronize(); raise that number to accumulate gradients"
            )
        if passes == self.options.passes_per_step:
            self._ready += 1
            if self._ready == len(self.parameters):
                self.start({})

    def start(self, sparse_dims: Mapping[Tensor, int]) -> None:
        """`sparse_dims` has the parameters whose gradient is sparse on some rank."""
        dense, self._landings = [], []
        for parameter in self.parameters:
            if not parameter.requires_grad and id(parameter) not in self._passes:
                continue
            if parameter.grad is None:
                parameter.grad = _zeros(parameter, sparse_dims.get(parameter, 0))
            elif _is_aliased(parameter.grad):
                parameter.grad = parameter.grad.clone()
            if parameter.grad.is_sparse and not self.options.sparse_as_dense:
                self._landings.append(self._start_sparse(parameter))
            else:
                dense.append(parameter)
        if dense:
            self._landings.append(self._start_dense(dense))

    def take_landings(self) -> list[Callable[[], None]]:
        """Functions that wait for what has started, and put the results in place."""
        landings = self._landings or []
        self.reset()
        return landings

    def _start_dense(self, parameters: list[Tensor]) -> Callable[[], None]:
        options, name = self.options, self._name(parameters[0])
        gradients = [parameter.grad for parameter in parameters]
        versions = [gradient._version for gradient in gradients]
        packed = [options.compression.compress(_to_dense(gradient)) for gradient in gradients]
        tensors = [tensor for tensor, _ in packed]
        flight = TENSORS.allreduce(
            tensors, name, options.op, options.scales, options.process_set, in_place=True
        )

        def land() -> None:
            outputs = flight.handle.wait()
            if any(map(_has_changed, gradients, versions)):
                raise AssertionError(
                    f"the gradient of {name!r} was changed while it was being reduced; call "
                    "optimizer.synchronize() before clipping or unscaling"
                )
            flight.finish(outputs)
            for parameter, gradient, (tensor, context) in zip(parameters, gradients, packed):
                result = options.compression.decompress(tensor, context)
                if gradient.is_sparse:
                    parameter.grad = result.to_sparse(gradient.sparse_dim())
                elif result is not gradient:
                    TENSORS.assign(gradient, result)

        return land

    def _start_sparse(self, parameter: Tensor) -> Callable[[], None]:
        options = self.options
        flight = start_sparse(
            parameter.grad, self._name(parameter), options.op, options.process_set
        )

        def land() -> None:
            parameter.grad = flight.wait()

        return land

    def _name(self, parameter: Tensor) -> str:
        return str(wire_names(self.options.process_set).of[parameter])

    def _forget_old_world(self) -> None:
        if self._channel is not self.options.process_set._channel:
            self.reset()


class Hook:
    """Tells a bundle of each backward pass through a parameter, while some optimizer holds this.

    Optimizers that share a parameter share its hook, so a gradient is reduced once.
    """

    _of: Any = WeakIdKeyDictionary()

    def __init__(self, parameter: Tensor, bundle: Bundle) -> None:
        self.bundle = bundle
        Hook._of[parameter] = weakref.ref(self)
        call = functools.partial(_count_pass, weakref.ref(self))
        weakref.finalize(self, parameter.register_post_accumulate_grad_hook(call).remove)

    @staticmethod
    def on(parameter: Tensor, bundle: Bundle) -> Hook:
        """The newest optimizer's bundle takes the parameter over."""
        hook: Hook | None = Hook._of[parameter]() if parameter in Hook._of else None
        if hook is None:
            return Hook(parameter, bundle)
        old, hook.bundle = hook.bundle, bundle
        old.parameters = [other for other in old.parameters if other is not parameter]
        return hook


def _count_pass(reference: Callable[[], Hook | None], parameter: Tensor) -> None:
    hook = reference()
    if hook is not None and hook.bundle.options.process_set.included():
        hook.bundle.count_pass(parameter)


def _is_aliased(gradient: Tensor) -> bool:
    """After `x + weight.view(...)`, autograd's gradients of the two are the same memory.

    The rest of the backward pass has yet to read it. A view is the program's own doing.
    """
    if gradient.is_sparse or gradient._is_view():
        return False
    storage = gradient.untyped_storage()
    # The gradient and `storage` are two of them.
    return bool(_count_users(storage._cdata) > 2)


def _read_use_count(storage: int) -> int:
    """For old releases, which have no call for it. Their count follows the vtable's pointer."""
    return ctypes.c_uint32.from_address(storage + ctypes.sizeof(ctypes.c_void_p)).value


_count_users = getattr(torch._C, "_storage_Use_Count", _read_use_count)


def _has_changed(gradient: Tensor, version: int) -> bool:
    """Slices of one buffer share their version, which then tells nothing."""
    if gradient._version == version:
        return False
    length = gradient.numel() * gradient.element_size()
    return bool(gradient.is_sparse or gradient.untyped_storage().nbytes() == length)


def _to_dense(gradient: Tensor) -> Tensor:
    return gradient.to_dense() if gradient.is_sparse else gradient


def _zeros(parameter: Tensor, sparse_dim: int) -> Tensor:
    if not sparse_dim:
        return torch.zeros_like(parameter)
    indices = parameter.new_empty((sparse_dim, 0), dtype=torch.int64)
    values = parameter.new_empty((0, *parameter.shape[sparse_dim:]))
    return torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)
