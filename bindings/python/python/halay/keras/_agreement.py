"""Comparing what the ranks of a process set have. All of them get the same answer or error."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import halay.numpy
from halay._basics import Max, rank
from halay._objects import allgather_object
from halay._process_sets import ProcessSet
from halay.keras._backend import backend, ops


def require_same(process_set: ProcessSet, facts: Mapping[str, object], fix: str) -> None:
    """Raises ValueError with the first fact on which two ranks differ."""
    (first, expected), *others = allgather_object((rank(), facts), process_set=process_set)
    for other, found in others:
        for name in {**expected, **found}:
            if expected.get(name) != found.get(name):
                raise ValueError(
                    f"fit: ranks disagree on {name}: {expected.get(name)} on rank {first}, "
                    f"{found.get(name)} on rank {other}; {fix}"
                )


def vote(process_set: ProcessSet, facts: Mapping[str, object], fix: str, flag: bool) -> bool:
    """Whether any rank has set `flag`. It is also a `require_same`, and small enough for a step."""
    digest = zlib.crc32(repr(facts).encode())
    own = np.array([digest, -digest, flag], np.int64)
    greatest = halay.numpy.allreduce(own, op=Max, process_set=process_set)
    if greatest[0] != -greatest[1]:
        require_same(process_set, facts, fix)
    return bool(greatest[2])


def require_same_values(process_set: ProcessSet, variables: Sequence[Any], fix: str) -> None:
    """It allows for rounding, since different processors may apply one gradient differently."""
    root, unequal = (process_set.ranks or [])[0], []
    for variable in variables:
        own = np.nan_to_num(np.array(ops.convert_to_numpy(variable), np.float32))
        roots = halay.numpy.broadcast(own, root, process_set=process_set)
        if not np.allclose(own, roots, rtol=0, atol=1e-4 * np.abs(roots).max(initial=0)):
            unequal.append(backend.name_of(variable))
    for other, paths in allgather_object((rank(), unequal), process_set=process_set):
        if paths:
            raise ValueError(f"fit: {paths[0]} differs between ranks {root} and {other}; {fix}")


def mean_metrics(process_set: ProcessSet, logs: Mapping[str, Any]) -> dict[str, Any]:
    """The mean of each number or array in any rank's logs, over the ranks that have it."""
    arrays = {name: _as_array(value) for name, value in logs.items()}
    own = {name: array for name, array in arrays.items() if array.dtype.kind in "fiu"}
    everyones = allgather_object(own, process_set=process_set)
    means = {}
    for name in sorted(set().union(*everyones)):
        values = [metrics[name] for metrics in everyones if name in metrics]
        mean = np.mean(values, axis=0, dtype=np.float64)
        means[name] = mean if mean.ndim else float(mean)
    return means


def _as_array(value: Any) -> Any:
    return ops.convert_to_numpy(value) if ops.is_tensor(value) else np.asarray(value)
