"""The signatures of `halay.numpy`, on pytrees."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.core import trace_state_clean

from halay._arguments import check_has_rows, check_scattering_op, choose_op, split_sizes
from halay._basics import Average
from halay._compression import Compressor, NoneCompressor, codec_of
from halay._process_sets import ProcessSet, channel_of, global_process_set
from halay.jax._primitive import Call, bind

Tree = Any
"""An array, or any pytree of them, whose leaves travel as one call."""


def allreduce(
    tensor: Tree,
    average: bool | None = None,
    name: str | None = None,
    compression: Compressor = NoneCompressor,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tree:
    """Returns the element-wise combination of all members' trees: by default, their average.

    The arguments are those of `halay.numpy.allreduce`. Quantisation keeps its residuals under
    `name`, so give one with `int8` or `int4`. The gradient of a `Sum` or `Average` is the same
    call; other operations have none.
    """
    leaves, structure = _flatten("allreduce", tensor, process_set)
    scales = prescale_factor, postscale_factor
    call = Call("allreduce", name, process_set, choose_op(op, average), scales)
    return structure.unflatten(_compressed(call, leaves, compression))


def reducescatter(
    tensor: Tree,
    name: str | None = None,
    compression: Compressor = NoneCompressor,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tree:
    """Combines all members' trees as `allreduce` does, and returns this member's rows.

    If the rows do not divide evenly, the first members get one more each. The gradient is an
    allgather, scaled as the call was.
    """
    check_scattering_op(op)
    leaves, structure = _flatten("reducescatter", tensor, process_set)
    group = channel_of(process_set).group
    rows = tuple(len(range(group.rank, len(leaf), group.size)) for leaf in leaves)
    scales = prescale_factor, postscale_factor
    call = Call("reducescatter", name, process_set, op, scales, rows=rows)
    return structure.unflatten(_compressed(call, leaves, compression))


def allgather(
    tensor: Tree, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tree:
    """Returns all members' arrays, concatenated along the first dimension in rank order.

    Within `jit`, all members must have the same number of rows. The gradient is a reduce-scatter of
    the sum.
    """
    leaves, structure = _flatten("allgather", tensor, process_set)
    own = np.array(list(map(len, leaves)), np.int32)
    if _is_traced(leaves) or not leaves:
        rows = own * channel_of(process_set).size
    else:
        (rows,) = bind(Call("allreduce", name and f"{name}.rows", process_set), [own])
    call = Call("allgather", name, process_set, rows=tuple(rows.tolist()))
    return structure.unflatten(bind(call, leaves))


def broadcast(
    tensor: Tree,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tree:
    """Returns the tree of `root_rank`, a global rank even in a process set.

    The gradient is the sum on the root, and zero elsewhere.
    """
    leaves, structure = _flatten("broadcast", tensor, process_set)
    channel_of(process_set).root(root_rank)
    call = Call("broadcast", name, process_set, root_rank=root_rank)
    return structure.unflatten(bind(call, leaves))


def alltoall(
    tensor: Tree,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tree:
    """Sends `splits[j]` rows to member j, and returns the rows received, in rank order.

    Without `splits`, every member is sent the same number of rows, and the gradient is an alltoall
    back. With `splits`, the result is a pair of the rows and how many came from each member, and
    the call cannot be within `jit` or `grad`.
    """
    leaves, structure = _flatten("alltoall", tensor, process_set)
    call = Call("alltoall", name, process_set, rows=tuple(map(len, leaves)))
    size = channel_of(process_set).size
    if splits is None:
        if any(rows % size for rows in call.rows):
            raise ValueError(f"alltoall cannot deal {call.rows} rows evenly to {size} ranks")
        return structure.unflatten(bind(call, leaves))
    if _is_traced([*leaves, splits]):
        raise ValueError("with splits, alltoall's shape is unknown; call it outside jit and grad")
    sizes = split_sizes(splits) or []
    if len(sizes) != size or any(sum(sizes) > rows for rows in call.rows):
        raise ValueError(f"splits is {sizes}; deal at most {call.rows} rows to {size} ranks")
    counting = replace(call, name=name and f"{name}.rows", rows=(size,))
    (counts,) = bind(counting, [np.array(sizes, np.int32)])
    call = replace(call, rows=(sum(counts.tolist()),) * len(leaves), splits=tuple(sizes))
    return structure.unflatten(bind(call, leaves)), counts


def _flatten(operation: str, tree: Tree, process_set: ProcessSet) -> tuple[list[Any], Any]:
    channel_of(process_set)
    leaves, structure = jax.tree.flatten(tree)
    leaves = list(map(jnp.asarray, leaves))
    for leaf in leaves:
        is_basic = isinstance(leaf.dtype, np.dtype) and leaf.dtype.kind in "biuf"
        if leaf.dtype != jnp.bfloat16 and not (is_basic and leaf.dtype.isbuiltin == 1):
            raise TypeError(
                f"a collective cannot take {leaf.dtype}; use bool, an integer or a float, or "
                "send it with broadcast_object or allgather_object"
            )
        if operation not in ("allreduce", "broadcast"):
            check_has_rows(operation, leaf.shape)
    return leaves, structure


def _compressed(call: Call, leaves: Sequence[Any], compression: Compressor) -> list[Any]:
    compression, codec = codec_of(compression)
    if codec is not None:
        call = replace(call, compression=codec[0], residuals=tuple(codec[1]))
    packed = list(map(compression.compress, leaves))
    results = bind(call, [array for array, _ in packed])
    return [compression.decompress(result, ctx) for result, (_, ctx) in zip(results, packed)]


def _is_traced(values: Sequence[Any]) -> bool:
    """A constant is no tracer, even within `jit`."""
    is_staged = not trace_state_clean()
    return is_staged or any(isinstance(each, jax.core.Tracer) for each in values)
