"""The hooks through which an optimizer hears of its gradients during the backward pass."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any, Callable, Union

import numpy as np
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from halay import _job
from halay._basics import Sum
from halay._objects import broadcast_object
from halay._process_sets import channel_of
from halay.torch._agreement import Agreement
from halay.torch._gradients import Gradient, Options
from halay.torch._names import wire_names
from halay.torch._reducers import Reducer

Groups = Union[int, Sequence[Sequence[Tensor]], None]


class Hook:
    """Tells a reducer of each backward pass through a parameter, while some optimizer holds this.

    Optimizers that share a parameter share its hook, so a gradient is reduced once.
    """

    _of: Any = WeakIdKeyDictionary()

    def __init__(self, gradient: Gradient, reducer: Reducer) -> None:
        self.gradient, self.is_shared = gradient, False
        self._report_to(reducer)
        parameter, was_trained = gradient.parameter, gradient.parameter.requires_grad
        Hook._of[parameter] = weakref.ref(self)
        call = functools.partial(_count_pass, weakref.ref(self))
        # A frozen parameter takes no hook, but keeps one, and may be thawed before any pass.
        handle = parameter.requires_grad_(True).register_post_accumulate_grad_hook(call)
        parameter.requires_grad_(was_trained)
        self.number = handle.id
        weakref.finalize(self, handle.remove)

    @staticmethod
    def on(parameter: Tensor, name: str, reducer: Reducer) -> Hook:
        """The newest optimizer's reducer takes the parameter over."""
        hook: Hook | None = Hook._of[parameter]() if parameter in Hook._of else None
        if hook is None:
            return Hook(Gradient(parameter, name), reducer)
        if hook.reducer.has_gradients():
            hook.reducer.discard()
        hook.reducer.remove(hook.gradient)
        hook.gradient.rename(name)
        hook.gradient.taken_by, hook.is_shared = None, True
        hook._report_to(reducer)
        return hook

    def _report_to(self, reducer: Reducer) -> None:
        self.reducer, self.agreement = reducer, Agreement.of(reducer.options.process_set)
        self.agreement.reducers.add(reducer)


def _count_pass(reference: Callable[[], Hook | None], parameter: Tensor) -> None:
    hook = reference()
    if hook is None or hook.reducer.options.process_set._channel is None:
        return
    hook.agreement.check_thread()
    is_last = next(reversed(parameter._post_accumulate_grad_hooks)) == hook.number
    hook.reducer.count_pass(hook.gradient, is_last)
    if hook.reducer.is_sending:
        hook.agreement.reduce_after_pass()


class Hooks:
    """Those of one optimizer."""

    def __init__(self, parameters: list[Tensor], groups: Groups, options: Options) -> None:
        self._reducer, self._names = Reducer(options), wire_names(options.process_set).of
        self._hooks: dict[Tensor, Hook] = {}
        # Mark the gradients that this optimizer has synchronized, and those it has stepped with.
        self._synchronized, self._stepped = object(), object()
        for group in self._form([p for p in parameters if p.requires_grad], groups):
            self._hook(group)
        self.watch(parameters)

    def watch(self, parameters: list[Tensor]) -> None:
        """Takes in those that are new."""
        for parameter in parameters:
            if parameter not in self._hooks and _can_be_trained(parameter):
                self._hook([parameter])

    def has_gradients(self) -> bool:
        """Whether a backward pass has come since they were last synchronized."""
        return any(
            reducer.has_gradients() and any(g.passes or g.is_reduced for g in gradients)
            for reducer, gradients in self._by_reducer().items()
        )

    def synchronize(self) -> bool:
        """Reduces what the backward pass did not, and returns whether it had done everything."""
        was_final = True
        for reducer, gradients in self._by_reducer().items():
            agreement = Agreement.of(reducer.options.process_set)
            reducer.order_stream()
            was_final &= agreement.finish(reducer, gradients, self._stepped)
            reducer.end_step(gradients, self._synchronized)
        return was_final

    def expect_passes(self) -> None:
        """More may follow `synchronize()`. Unlike an average, a sum must not be reduced twice."""
        for reducer, gradients in self._by_reducer().items():
            for gradient in gradients if reducer.options.op == Sum else ():
                gradient.expect_late_pass()

    def release(self, has_stepped: bool) -> None:
        """The optimizer has stepped with the gradients, or else zeroed them."""
        for hook in self._hooks.values():
            hook.gradient.taken_by = self._stepped if has_stepped and hook.is_shared else None
            hook.gradient.forget_late_pass()

    def discard(self) -> None:
        for reducer in self._by_reducer():
            reducer.discard()

    def _by_reducer(self) -> dict[Reducer, list[Gradient]]:
        """Later optimizers may have taken some over. Every rank lists them in the same order."""
        if len(self._reducer.bundles) == len(self._hooks):
            return {self._reducer: list(self._reducer.bundles)} if self._hooks else {}
        found: dict[Reducer, list[Gradient]] = {}
        for hook in self._hooks.values():
            found.setdefault(hook.reducer, []).append(hook.gradient)
        return dict(sorted(found.items(), key=lambda item: item[0].index()[0]))

    def _hook(self, group: list[Tensor]) -> None:
        hooks = {p: Hook.on(p, self._names[p], self._reducer) for p in group}
        self._hooks.update(hooks)
        self._reducer.add([hook.gradient for hook in hooks.values()])

    def _form(self, parameters: list[Tensor], groups: Groups) -> list[list[Tensor]]:
        if not groups:
            return []
        if not isinstance(groups, int):
            trained = set(parameters)
            return [sorted(trained.intersection(g), key=self._names.__getitem__) for g in groups]
        parameters = self._in_order_of_first_rank(list(dict.fromkeys(parameters)))
        cuts = np.array_split(np.arange(len(parameters)), groups)
        return [[parameters[index] for index in cut] for cut in cuts]

    def _in_order_of_first_rank(self, parameters: list[Tensor]) -> list[Tensor]:
        # A newcomer to an elastic job makes its optimizer while the others are training.
        if _job.current().is_elastic:
            return parameters
        process_set = self._reducer.options.process_set
        first = channel_of(process_set).ranks[0]
        names = [self._names[parameter] for parameter in parameters]
        order = broadcast_object(names, first, "optimizer.groups", process_set)
        places = {name: place for place, name in enumerate(order)}
        return sorted(parameters, key=lambda p: places.get(self._names[p], len(places)))


def _can_be_trained(parameter: Tensor) -> bool:
    is_real = parameter.is_floating_point() and not parameter.is_inference()
    return bool(parameter.requires_grad or is_real)
