"""How ranks agree, at the end of a backward pass, on which gradients to reduce.

A rank cannot just wait for the gradients that it has started, since another may not have made them
in that pass. So it first sends a status, which travels beside the last gradients. Every other rank
answers with its own, from the end of a pass or from `step()`. If the statuses show that all ranks
want the same, which is usual, that is all. Otherwise the ranks exchange a table for each optimizer,
and reduce whatever any of them wants; a rank that has made nothing gives zeros.

`step()` goes on answering until no rank is in a pass. It sends nothing if the last statuses showed
that no pass can follow.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from halay import _job
from halay._basics import Max
from halay._process_sets import ProcessSet, channel_of
from halay.exceptions import HalayError
from halay.torch._gradients import Gradient
from halay.torch._names import wire_names
from halay.torch._reducers import Plan, Reducer
from halay.torch._tensors import wait_for_all

_DIGESTS = 2**62


class Status(NamedTuple):
    """A rank's, or the greatest of all ranks'. With its negation, that shows if a number agrees."""

    is_in_pass: int
    is_past_passes: int
    can_take_more: int
    has_local_gradients: int
    first_key: int
    digest: int
    negated_digest: int
    step_key: int
    negated_step_key: int


class Step(NamedTuple):
    """What a rank in `step()` wants reduced, once no rank is in a pass."""

    reducer: Reducer
    gradients: list[Gradient]
    has_local_gradients: bool


class Agreement:
    """The reducers of one process set."""

    def __init__(self, process_set: ProcessSet) -> None:
        self._process_set = process_set
        self.reducers: weakref.WeakSet[Reducer] = weakref.WeakSet()
        self._pass: int | None = None
        self._lock = threading.Lock()
        self._failure: Exception | None = None

    @staticmethod
    def of(process_set: ProcessSet) -> Agreement:
        agreement = _agreements.get(process_set)
        if agreement is None:
            agreement = _agreements[process_set] = Agreement(process_set)
        return agreement

    def check_thread(self) -> None:
        """A gradient can come while ranks are agreeing only if another thread is training too."""
        if self._lock.locked():
            raise _two_threads()

    def reduce_after_pass(self) -> None:
        """Has the backward pass that is running end with this set's gradients reduced."""
        running = torch._C._current_graph_task_id()
        if self._pass != running:
            self._pass = running
            engine = torch.autograd.Variable._execution_engine
            engine.queue_callback(functools.partial(_end_pass, running))

    def finish(self, reducer: Reducer, gradients: list[Gradient], taker: object) -> bool:
        """Leaves `gradients` reduced, and returns whether the backward pass had done all of it."""
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure
        reducer.refresh()
        if reducer.is_complete:
            return True
        while True:
            early = [g for g in gradients if g.is_reduced]
            missing = [
                g
                for g in gradients
                if not g.is_reduced and g.parameter.requires_grad and not _is_taken(g, taker)
            ]
            # The program may have edited reduced gradients by what it found in these, as clipping
            # does, and each rank found something else.
            is_local = any(each.is_sending for each in self.reducers) and (
                any(each.unreduced for each in self.reducers) or any(map(_is_nonzero, missing))
            )
            if not self._exchange(False, Step(reducer, missing, is_local)).is_in_pass:
                break
        again = [g for g in gradients if _is_taken(g, taker)]
        if reducer.is_uneven:
            again += early
        if again:
            try:
                reducer.equalize(again)
            except HalayError:
                reducer.discard()
                raise
        return bool(early) and not again

    def _exchange(self, is_in_pass: bool, step: Step | None = None) -> Status:
        """Sends one status, and reduces what the ranks then agree on."""
        if not self._lock.acquire(blocking=False):
            raise _two_threads()
        reducers = {reducer.index()[0]: reducer for reducer in self.reducers if reducer.bundles}
        try:
            return self._reduce(reducers, is_in_pass, step)
        except HalayError:
            for reducer in reducers.values():
                reducer.discard()
            raise
        finally:
            self._lock.release()

    def _reduce(self, reducers: dict[int, Reducer], is_in_pass: bool, step: Step | None) -> Status:
        due = {key: reducer.plan(()) for key, reducer in reducers.items() if _is_due(reducer)}
        step_key = 0 if step is None else step.reducer.index()[0]
        wanted = due if step is None else {**due, step_key: step.reducer.plan(step.gradients)}
        digest = (sum(code for _, code in wanted.values()) + is_in_pass) % _DIGESTS
        names, inner_sets = wire_names(self._process_set), self._inner_sets()
        # With several optimizers, a pass of another's can still change what clipping does.
        can_take_more = len(reducers) != 1 or any(r.can_take_more() for r in reducers.values())
        mine = Status(
            is_in_pass=is_in_pass,
            is_past_passes=not is_in_pass,
            can_take_more=can_take_more or not names.is_checked(self._process_set),
            has_local_gradients=step is not None and step.has_local_gradients,
            first_key=max(due, default=0),
            digest=digest,
            negated_digest=-digest,
            step_key=step_key,
            negated_step_key=-step_key,
        )
        prints = names.fingerprints(self._process_set, step is not None)
        numbers = np.array([*mine, *prints, *map(_has_due, inner_sets)], np.int64)
        self._maximum("gradients.end of backward() or step()", numbers)
        rest = iter(numbers.tolist())
        status = Status(*(next(rest) for _ in mine))
        prints = [next(rest) for _ in prints]

        first_key = status.first_key
        if status.is_in_pass or step is None:
            wanted = due
        elif status.step_key != -status.negated_step_key:
            raise self._unlike_optimizers(step.reducer)
        else:
            first_key = max(first_key, step_key)
        if status.digest == -status.negated_digest:
            plans = {reducers[key]: plan for key, (plan, _) in wanted.items()}
        else:
            plans = self._merge(
                reducers, {key: plan for key, (plan, _) in wanted.items()}, first_key
            )
        for reducer, plan in plans.items():
            reducer.start(plan)
        wait_for_all(reducer.wait for reducer in plans)

        if status.is_in_pass and status.is_past_passes:
            for reducer in reducers.values():
                if reducer.is_sending and not reducer.is_complete:
                    reducer.is_uneven, reducer.has_missed_edits = True, not is_in_pass
        elif status.is_in_pass:
            for reducer in plans:
                reducer.is_complete = not status.can_take_more and not reducer.is_uneven
        elif step is not None:
            names.check(self._process_set, prints)
            for reducer in reducers.values() if status.has_local_gradients else ():
                reducer.is_uneven |= reducer.is_sending and not reducer.is_complete
        # A member whose pass did not reach the smaller set would otherwise keep the others waiting.
        for inner, is_due in zip(inner_sets, rest):
            if is_due and inner.included():
                Agreement.of(inner)._exchange(is_in_pass)
        return status

    def _merge(
        self, reducers: dict[int, Reducer], mine: dict[int, Plan], key: int
    ) -> dict[Reducer, Plan]:
        """What any rank wants, from the greatest key down. Each table ends with the next key."""
        plans = {}
        while key:
            reducer = reducers.get(key)
            rows: Any = [] if reducer is None else reducer.to_table(mine.get(key, {}))
            next_key = max((other for other in mine if other < key), default=0)
            table = np.append(np.asarray(rows, np.int64), next_key)
            try:
                self._maximum("gradients.used parameters", table)
            except HalayError as error:
                if error.kind != "Mismatch":
                    raise
                raise self._unlike_optimizers(reducer) from None
            if reducer is None:
                raise self._unlike_optimizers(None)
            plans[reducer], key = reducer.from_table(table[:-1]), int(table[-1])
        return plans

    def _inner_sets(self) -> Sequence[ProcessSet]:
        """Those that lie within this one, largest first. All its members list the same."""
        sets, ranks = _job.current().sets, self._process_set.ranks or ()
        others = [other for other in sets.values() if other is not self._process_set]
        members = set(ranks) if others else set()
        return sorted(
            (other for other in others if members.issuperset(other.ranks or ())), key=_order
        )

    def _maximum(self, name: str, numbers: NDArray[np.int64]) -> None:
        channel_of(self._process_set).group.allreduce(name, [numbers], None, Max).wait()

    def _unlike_optimizers(self, reducer: Reducer | None) -> HalayError:
        own = "lacks an optimizer that another rank is using"
        if reducer is not None:
            gradients = reducer.index()[1]
            own = (
                f"is using an optimizer of {len(gradients)} parameters, from "
                f"{gradients[0].name!r} on, and another rank is not"
            )
        for each in self.reducers:
            each.abandon()
        error = HalayError(
            f"Mismatched calls: rank {_job.current().world.everyone().rank} {own}; all ranks must "
            "wrap optimizers with the same parameter names and groups, and wrap and step them in "
            "the same order"
        )
        error.kind = "Mismatch"
        return error


_agreements: weakref.WeakValueDictionary[ProcessSet, Agreement] = weakref.WeakValueDictionary()


def _end_pass(ended: int) -> None:
    agreements = [each for each in list(_agreements.values()) if each._pass == ended]
    if _hand_to_outer_pass(agreements):
        return
    # All ranks take their sets in one order, so that they cannot wait in a circle.
    for agreement in sorted(agreements, key=lambda each: _order(each._process_set)):
        agreement._pass = None
        try:
            if any(map(_is_due, agreement.reducers)):
                agreement._exchange(True)
        except Exception as error:
            # PyTorch 2.1 loses an exception from a GPU's thread, so `step()` raises it there.
            if torch.__version__ >= "2.2" or not torch.cuda.is_initialized():
                raise
            agreement._failure = error


def _hand_to_outer_pass(agreements: list[Agreement]) -> bool:
    """Reentrant checkpointing runs a pass within a node of another. Only the outermost waits."""
    node = torch._C._current_autograd_node()
    followers = [] if node is None else [f for f, _ in node.next_functions if f is not None]

    def resume(_: Any) -> None:
        for handle in handles:
            handle.remove()
        for agreement in agreements:
            agreement.reduce_after_pass()

    handles = [follower.register_prehook(resume) for follower in followers]
    return bool(handles)


def _order(process_set: ProcessSet) -> tuple[int, int]:
    return -(process_set.size() or 0), process_set.process_set_id or 0


def _is_due(reducer: Reducer) -> bool:
    return reducer.has_gradients() and reducer.is_sending and bool(reducer.unreduced)


def _has_due(process_set: ProcessSet) -> bool:
    agreement = _agreements.get(process_set)
    return agreement is not None and any(map(_is_due, agreement.reducers))


def _is_taken(gradient: Gradient, taker: object) -> bool:
    """Whether it still holds what was reduced for `synchronize()`, or for another optimizer."""
    if gradient.taken_by is None or gradient.taken_by is taker:
        return False
    return gradient.parameter.requires_grad and gradient.parameter.grad is not None


def _is_nonzero(gradient: Gradient) -> bool:
    tensor = gradient.parameter.grad
    return tensor is not None and bool((tensor._values() if tensor.is_sparse else tensor).any())


def _two_threads() -> RuntimeError:
    return RuntimeError(
        "two threads are in backward() or step() at once with optimizers of one process set, and "
        "ranks could not tell their gradients apart; train them from one thread"
    )
