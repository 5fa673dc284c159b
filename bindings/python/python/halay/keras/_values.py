"""Collectives on anything that Keras can make a tensor of."""

from __future__ import annotations

from typing import Any

from halay._arguments import choose_op
from halay._basics import Average
from halay._compression import Compressor, NoneCompressor
from halay.keras._backend import framework, ops


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: int | None = None,
    compression: Compressor = NoneCompressor,
) -> Any:
    """Returns the element-wise combination of all ranks' values: by default, their average.

    The arguments mean what they do in `halay.numpy.allreduce`.
    """
    return framework.allreduce(
        ops.convert_to_tensor(value),
        name=name,
        compression=compression,
        op=choose_op(op, average),
        prescale_factor=prescale_factor,
        postscale_factor=postscale_factor,
    )


def allgather(value: Any, name: str | None = None) -> Any:
    """Returns all ranks' values, concatenated along the first dimension in rank order."""
    return framework.allgather(ops.convert_to_tensor(value), name=name)


def broadcast(value: Any, root_rank: int, name: str | None = None) -> Any:
    """Returns the value of `root_rank`."""
    return framework.broadcast(ops.convert_to_tensor(value), root_rank, name=name)


def reducescatter(value: Any, name: str | None = None, op: int = Average) -> Any:
    """Combines all ranks' values as `allreduce` does, and returns this rank's rows.

    If the rows do not divide evenly, the first ranks get one more each.
    """
    return framework.reducescatter(ops.convert_to_tensor(value), name=name, op=op)


def broadcast_global_variables(root_rank: int) -> None:
    """Raises RuntimeError, since Keras has no global variables in eager execution."""
    raise RuntimeError(
        "Keras has no global variables in eager execution; give fit a "
        f"callbacks.BroadcastGlobalVariablesCallback({root_rank})"
    )
