"""The gradients that travel under one optimizer's options, and when each of them starts."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterable
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from halay._basics import Average, Max, Sum
from halay._compression import NoneCompressor
from halay._process_sets import channel_of
from halay.exceptions import HalayError
from halay.torch._gradients import ABSENT, DENSE, Gradient, Options, Reduction
from halay.torch._names import digest, wire_names
from halay.torch._overlaps import overlapping
from halay.torch._tensors import wait_for_all

# The gradients that all ranks are to reduce, each with its layout.
Plan = dict[Gradient, int]


class Bundle:
    """Gradients that travel as one call: a single one, or one of `groups`."""

    def __init__(self, gradients: Iterable[Gradient]) -> None:
        self.gradients = list(gradients)
        self.ready: set[Gradient] = set()


class Reducer:
    """Starts a bundle once the backward pass has made all of it, and the rest when told to."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.bundles: dict[Gradient, Bundle] = {}
        # Those with a pass that no finished call has carried, and those of them yet to start.
        self.unreduced: dict[Gradient, None] = {}
        self._unstarted: dict[Gradient, None] = {}
        self._tied: set[Gradient] = set()
        self._reductions: list[Reduction] = []
        # On a GPU: the point at which the reduced gradients are in place, and its device.
        self._in_place: tuple[torch.cuda.Event, torch.device] | None = None
        self._index: tuple[int, list[Gradient]] | None = None
        self._channel, self._names = options.process_set._channel, wire_names(options.process_set)
        self._names_version = self._names.version
        # Once any gradient has left, every pass of the step ends with all of them reduced.
        self.is_sending = False
        # The ranks have agreed that no pass can follow, so the step has nothing to wait for.
        self.is_complete = False
        # The program may have changed the reduced gradients differently on each rank. A rank that
        # got them only after its own passes has missed those changes.
        self.is_uneven = self.has_missed_edits = False

    def add(self, gradients: list[Gradient]) -> None:
        self.bundles.update(dict.fromkeys(gradients, Bundle(gradients)))
        self.is_complete = False
        self._index = None

    def remove(self, gradient: Gradient) -> None:
        self.bundles.pop(gradient).gradients.remove(gradient)
        self._index = None

    def index(self) -> tuple[int, list[Gradient]]:
        """A key by which other ranks find their twin of this, and its gradients in their order."""
        self.refresh()
        if self._index is None:
            gradients = sorted(self.bundles, key=lambda gradient: gradient.name)
            names = [[g.name for g in bundle.gradients] for bundle in set(self.bundles.values())]
            self._index = digest(sorted(names)), gradients
        return self._index

    def count_pass(self, gradient: Gradient, is_last_hook: bool) -> None:
        """The backward pass has added to `gradient`. A later hook may still change it."""
        self.refresh()
        if not self.unreduced:
            self._tied = overlapping((each, each.parameter.grad) for each in self.bundles)
        wanted = self.options.passes_per_step
        if gradient.passes >= wanted:
            raise AssertionError(
                f"the gradient of {gradient.name!r} was computed more than "
                f"backward_passes_per_step={wanted} times before step() or synchronize(); raise "
                "that number to accumulate gradients"
            )
        gradient.count_pass()
        self.unreduced[gradient] = self._unstarted[gradient] = None
        if gradient.passes < wanted:
            return
        self.is_sending = True
        # Whether a sparse gradient is gathered depends on the other ranks' layouts.
        if is_last_hook and gradient not in self._tied and gradient.layout() == DENSE:
            bundle = self.bundles[gradient]
            bundle.ready.add(gradient)
            if len(bundle.ready) == len(bundle.gradients):
                self._start(dict.fromkeys(bundle.gradients, DENSE), (), self.options)
                bundle.ready.clear()

    def plan(self, more: Iterable[Gradient]) -> tuple[Plan, int]:
        """What this rank would yet start, and a digest of that and of what it has started."""
        plan = {gradient: gradient.layout() for gradient in (*self._unstarted, *more)}
        codes = sum(gradient.code for gradient in self.unreduced if gradient not in plan)
        codes += sum(gradient.code * (1 + layout % DENSE) for gradient, layout in plan.items())
        return plan, codes + self.index()[0]

    def to_table(self, plan: Plan) -> NDArray[np.int64]:
        """For each gradient, whether this rank wants it reduced, and then for each its layout."""
        gradients = self.index()[1]
        wanted = [gradient in plan or gradient in self.unreduced for gradient in gradients]
        return np.array(wanted + [gradient.layout() for gradient in gradients], np.int64)

    def from_table(self, table: NDArray[np.int64]) -> Plan:
        wanted, layouts = table.reshape(2, -1).tolist()
        rows = zip(self.index()[1], wanted, layouts)
        return {g: layout for g, is_wanted, layout in rows if is_wanted and g.in_flight is None}

    def start(self, plan: Plan, options: Options | None = None) -> None:
        """Starts what the backward pass did not."""
        options = options or self.options
        tied = overlapping((gradient, gradient.parameter.grad) for gradient in plan)
        for bundle in dict.fromkeys(map(self.bundles.__getitem__, plan)):
            bundle.ready.clear()
            dense = {}
            for gradient in filter(plan.__contains__, bundle.gradients):
                if options.sparse_as_dense or plan[gradient] in (ABSENT, DENSE):
                    dense[gradient] = plan[gradient]
                else:
                    self._start({gradient: plan[gradient]}, tied, options)
            if dense:
                self._start(dense, tied, options)

    def wait(self) -> None:
        """Returns once every gradient that has started is in place."""
        wait_for_all(reduction.wait for reduction in self._reductions)
        device = next((r.device for r in self._reductions if r.device.type == "cuda"), None)
        if device is not None:
            self._in_place = torch.cuda.current_stream(device).record_event(), device
        self._reductions.clear()
        for gradient in self.unreduced:
            if gradient.passes < self.options.passes_per_step:
                gradient.expect_late_pass()
        self.unreduced.clear()
        self.is_sending = True

    def order_stream(self) -> None:
        """The backward pass may have waited for the gradients on another stream than this one."""
        if self._in_place is not None:
            event, device = self._in_place
            torch.cuda.current_stream(device).wait_event(event)

    def equalize(self, gradients: list[Gradient]) -> None:
        """Replaces reduced gradients by their mean over the ranks that saw the program's edits."""
        channel, name = channel_of(self.options.process_set), self.index()[1][0].name
        count = np.array([not self.has_missed_edits], np.int64)
        table = self.to_table(dict.fromkeys(gradients, ABSENT))
        counting = channel.group.allreduce(f"gradients.sources.{name}", [count], None, Sum)
        comparing = channel.group.allreduce(f"gradients.layouts.{name}", [table], None, Max)
        wait_for_all([counting.wait, comparing.wait])
        if not count[0]:
            return
        plan, factor = self.from_table(table), channel.size / int(count[0])
        for gradient in plan:
            gradient.reset()
            if self.has_missed_edits and gradient.parameter.grad is not None:
                with torch.no_grad():
                    gradient.parameter.grad.zero_()
        mean = replace(self.options, compression=NoneCompressor, op=Average, scales=(1.0, factor))
        self.start(plan, mean)
        self.wait()
        for gradient, layout in plan.items():
            if layout not in (ABSENT, DENSE) and not mean.sparse_as_dense:
                gradient.parameter.grad = gradient.parameter.grad * factor

    def has_gradients(self) -> bool:
        """Whether a backward pass has come since the last step."""
        self.refresh()
        return self.is_sending or bool(self.unreduced)

    def can_take_more(self) -> bool:
        wanted = self.options.passes_per_step
        return any(g.passes < wanted and g.parameter.requires_grad for g in self.bundles)

    def end_step(self, gradients: Iterable[Gradient], taken_by: object) -> None:
        for gradient in gradients:
            gradient.taken_by = taken_by if gradient.is_reduced or gradient.taken_by else None
            gradient.reset()
        # An optimizer that shares only some of the parameters leaves the others as they are.
        self.is_sending, self.is_complete = any(g.is_reduced for g in self.bundles), False
        if not self.is_sending:
            self.is_uneven = self.has_missed_edits = False

    def discard(self) -> None:
        """Forgets the backward passes so far, once nothing writes to their gradients."""
        with contextlib.suppress(HalayError):
            self.wait()
        self.abandon()

    def abandon(self) -> None:
        """Forgets them without waiting."""
        for reduction in self._reductions:
            reduction.abandon()
        for bundle in self.bundles.values():
            bundle.ready.clear()
        self._reductions, self.unreduced, self._unstarted = [], {}, {}
        self.end_step(self.bundles, None)

    def refresh(self) -> None:
        """Follows a change of names, and forgets the passes of an elastic job's last world."""
        if self._names_version != self._names.version:
            self._names_version, self._index = self._names.version, None
            for gradient in self.bundles:
                gradient.rename(self._names.of[gradient.parameter])
        if self._channel is not self.options.process_set._channel:
            self._channel = self.options.process_set._channel
            self.discard()

    def _start(self, layouts: Plan, tied: Container[Gradient], options: Options) -> None:
        self._reductions.append(Reduction(layouts, tied, options))
        for gradient in layouts:
            self.unreduced[gradient] = None
            self._unstarted.pop(gradient, None)
