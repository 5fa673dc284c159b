"""Making sure, as a graph runs, that the calls which share a name are one call."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Optional

import numpy as np
import tensorflow as tf

from halay._basics import Max
from halay._process_sets import Channel, channel_of
from halay.exceptions import HalayError, _refusal
from halay.tensorflow._graphs import Kernel
from halay.tensorflow._names import Call

NamedKernel = Callable[[Optional[str], Sequence[tf.Tensor]], Sequence[tf.Tensor]]
"""A kernel that is told its call's name."""

_locks: dict[object, threading.Lock] = {}
_refusals: Counter[object] = Counter()
"""How often each call was refused as it ran, since the ranks last agreed on that."""


def matched(call: Call, kernel: NamedKernel) -> Kernel:
    """The result takes the call's caller before the kernel's inputs."""

    def run(tensors: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        number, thread, is_shared = tensors[0].numpy().tolist()
        # The extension has # for the types within one call.
        name = f"{call.name}~{number}" if number else f"{call.name}"
        channel = channel_of(call.process_set)
        key = (call.operation, name, call.process_set.process_set_id)
        with _locks.setdefault(key, threading.Lock()):
            refusals = call.refusals + _refusals[channel, key]
            if thread or refusals:
                _compare(channel, call.operation, name, (thread, refusals), is_shared)
                del _refusals[channel, key]
            try:
                return kernel(name, tensors[1:])
            except (ValueError, HalayError) as error:
                if getattr(error, "kind", "InvalidCall") == "InvalidCall":
                    _refusals[channel, key] += 1
                raise

    return run


def _compare(
    channel: Channel, operation: str, name: str, state: tuple[int, int], is_shared: bool
) -> None:
    """It goes under the call's own name, so a rank with nothing to compare gets a mismatch."""
    size, own = channel.size, channel.group.rank
    # Each is a number with a rank in its low digit, so the greatest says whose it is.
    signed = [sign * each for each in (*state, is_shared) for sign in (1, -1)]
    greatest = np.array(signed, np.int64).reshape(3, 2, 1) * size + own
    threads = (
        "a graph's calls match by name, so run it in one thread at a time and in the same order on "
        "all ranks, or give each thread a process set or names of its own"
    )
    refused = "correct the arguments on all ranks"
    try:
        with channel.call(operation, name) as call:
            channel.group.allreduce(call, [greatest], None, Max).wait()
    except HalayError as error:
        if error.kind != "Mismatch":
            raise
        cause = (
            f"went on after a call was refused, and others did not; {refused}"
            if state[1]
            else f"made it in a thread, and others in the main one; {threads}"
        )
        raise _mismatch(operation, name, f"rank {channel.ranks[own]} {cause}") from None
    values, places = np.divmod(greatest[..., 0], size)
    problems = [
        f"made it in different threads; {threads}",
        f"had different calls refused before it; {refused}",
    ]
    for (most, least), pair, problem in zip(values, places, problems):
        if most != -least:
            first, second = sorted(channel.ranks[place] for place in pair)
            raise _mismatch(operation, name, f"ranks {first} and {second} {problem}")
    if values[2, 0]:
        cause = f"rank {channel.ranks[places[2, 0]]} made it in one of several like tasks of a pool"
        raise _mismatch(operation, name, f"{cause}; {threads}")


def _mismatch(operation: str, name: str, cause: str) -> HalayError:
    error = _refusal(f'Mismatched calls: {operation} "{name}": {cause}')
    error.kind = "Mismatch"
    return error
