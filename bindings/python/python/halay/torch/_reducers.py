"""What the ranks of an optimizer combine: its gradients, or under Adasum its steps."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Callable, TypeVar, Union

import numpy as np
import torch
from torch import Tensor

from halay import _job
from halay._basics import Adasum, Max
from halay._objects import broadcast_object
from halay._process_sets import channel_of
from halay.exceptions import HalayError
from halay.torch._gradients import Bundle, Hook, Options
from halay.torch._names import wire_names
from halay.torch._tensors import TENSORS, wait_for_all

Groups = Union[int, Sequence[Sequence[Tensor]], None]
Result = TypeVar("Result")


class GradientReducer:
    """The hooks and bundles of one optimizer."""

    def __init__(self, parameters: list[Tensor], groups: Groups, options: Options) -> None:
        self._options, self._names = options, wire_names(options.process_set).of
        self._hooks: dict[Tensor, Hook] = {}
        for group in self._form([p for p in parameters if p.requires_grad], groups):
            self._hook(group)
        self.watch(parameters)

    def watch(self, parameters: list[Tensor]) -> None:
        """Takes in those that are new, or no longer frozen."""
        for parameter in parameters:
            if parameter.requires_grad and parameter not in self._hooks:
                self._hook([parameter])

    def has_gradients(self) -> bool:
        return any(bundle.has_gradients() for bundle in self._bundles())

    def reduce(self) -> None:
        """Starts what the backward pass did not, and waits for all."""
        bundles = self._bundles()
        try:
            # A rank that made no use of a parameter cannot tell whether to gather or to reduce it.
            parameters = sorted(self._hooks, key=self._names.__getitem__)
            sparse_dims = {p: n for p, n in zip(parameters, self._sparse_dims(parameters)) if n}
            for bundle in bundles:
                if not bundle.has_started():
                    bundle.start(sparse_dims)
        except HalayError:
            self.discard()
            raise
        wait_for_all([landing for bundle in bundles for landing in bundle.take_landings()])

    def discard(self) -> None:
        """Forgets the backward passes so far, once nothing writes to their gradients."""
        for bundle in self._bundles():
            for land in bundle.take_landings():
                with contextlib.suppress(HalayError, AssertionError):
                    land()

    def _sparse_dims(self, parameters: list[Tensor]) -> list[int]:
        gradients = [parameter.grad for parameter in parameters]
        mine = [g.sparse_dim() if g is not None and g.is_sparse else 0 for g in gradients]
        if not mine:
            return []
        return _maximum(mine, f"sparsity.{self._names[parameters[0]]}", self._options)

    def _bundles(self) -> list[Bundle]:
        return list(dict.fromkeys(hook.bundle for hook in self._hooks.values()))

    def _hook(self, group: list[Tensor]) -> None:
        bundle = Bundle(group, self._options)
        self._hooks.update((parameter, Hook.on(parameter, bundle)) for parameter in group)

    def _form(self, parameters: list[Tensor], groups: Groups) -> list[list[Tensor]]:
        if not groups:
            return []
        if not isinstance(groups, int):
            trained = set(parameters)
            return [sorted(trained.intersection(g), key=self._names.__getitem__) for g in groups]
        parameters = self._in_order_of_first_rank(parameters)
        cuts = np.array_split(np.arange(len(parameters)), groups)
        return [[parameters[index] for index in cut] for cut in cuts]

    def _in_order_of_first_rank(self, parameters: list[Tensor]) -> list[Tensor]:
        # A newcomer to an elastic job makes its optimizer while the others are training.
        if _job.current().is_elastic:
            return parameters
        process_set = self._options.process_set
        first = channel_of(process_set).ranks[0]
        names = [self._names[parameter] for parameter in parameters]
        order = broadcast_object(names, first, "optimizer.groups", process_set)
        places = {name: place for place, name in enumerate(order)}
        return sorted(parameters, key=lambda p: places.get(self._names[p], len(places)))


def combine_steps(parameters: list[Tensor], step: Callable[[], Result], options: Options) -> Result:
    """Takes this rank's own `step`, and then replaces it with the Adasum of all ranks' steps."""
    names: Mapping[Tensor, str] = wire_names(options.process_set).of
    starts = {p: p.detach().clone() for p in parameters if p.requires_grad}
    result = step()

    def start(parameter: Tensor, before: Tensor) -> Callable[[], None]:
        delta, context = options.compression.compress(parameter - before)
        flight = TENSORS.allreduce(
            [delta], names[parameter], Adasum, (1.0, 1.0), options.process_set, in_place=True
        )

        def land() -> None:
            flight.wait()
            torch.add(before, options.compression.decompress(delta, context), out=parameter)

        return land

    with torch.no_grad():
        wait_for_all([start(parameter, before) for parameter, before in starts.items()])
    return result


def share_overflow(parameters: list[Tensor], options: Options) -> None:
    """If any rank's gradients are not finite, makes all so, and a loss scaler skips on each."""
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    values = [gradient._values() if gradient.is_sparse else gradient for gradient in gradients]
    is_finite = all(value.isfinite().all() for value in values)
    if _maximum([not is_finite], "optimizer.overflow", options)[0]:
        for value in values:
            value.fill_(torch.inf)


def _maximum(numbers: Sequence[int], name: str, options: Options) -> list[int]:
    array = np.array(numbers, np.uint8)
    channel_of(options.process_set).group.allreduce(name, [array], None, Max).wait()
    return list(array.tolist())
