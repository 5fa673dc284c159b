"""Horovod's rules for the arguments of collectives, which hold in every framework."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from halay._basics import Average, Sum
from halay.exceptions import _refusal


def choose_op(op: int | None, average: bool | None) -> int:
    """`average` is the old way to say Average or Sum."""
    if average is None:
        return Average if op is None else op
    if op is not None:
        raise ValueError("both average and op are given; give op alone")
    warnings.warn("average is deprecated; give op instead", DeprecationWarning, stacklevel=3)
    return Average if average else Sum


def check_has_rows(operation: str, shape: Sequence[int]) -> None:
    if len(shape) == 0:
        message = f"{operation} works on rows, and a scalar has none; reshape it to [1]"
        raise ValueError(message) if operation == "reducescatter" else _refusal(message)


def check_scattering_op(op: int) -> None:
    if op not in (Sum, Average):
        raise _refusal(f"reducescatter takes Sum or Average, and op is {op}")


def split_sizes(splits: Any) -> list[int] | None:
    """The `splits` of an alltoall, from a list or any framework's tensor."""
    if splits is None:
        return None
    sizes = np.asarray(splits.tolist() if hasattr(splits, "tolist") else splits)
    if sizes.ndim != 1 or sizes.dtype.kind not in "iu" or (sizes < 0).any():
        raise ValueError(f"splits is {splits!r}; give a count of rows for each rank")
    return [int(size) for size in sizes]
