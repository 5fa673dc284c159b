"""The back end of `ray.util.collective` named "halay", for NumPy arrays and PyTorch tensors.

```python
import numpy as np
import ray
from ray.util import collective

import halay.ray.collective


@ray.remote
class Worker:
    def total(self, rank):
        halay.ray.collective.register()
        collective.init_collective_group(2, rank, backend="halay")
        values = np.ones(4)
        collective.allreduce(values)
        return values


workers = [Worker.remote(), Worker.remote()]
print(ray.get([worker.total.remote(rank) for rank, worker in enumerate(workers)]))
```

It needs a Ray that has `register_collective_backend`, and has no `_multigpu` calls.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from ray.util.collective.backend_registry import register_collective_backend
from ray.util.collective.collective_group.base_collective_group import BaseGroup
from ray.util.collective.types import ReduceOp

from halay._basics import Max, Min, Product, Sum
from halay._eager import ON_HOST, Framework
from halay._native import Member, OrderedGroup
from halay.numpy import _NumPy
from halay.ray._ticket import TicketExchange

__all__ = ["HalayGroup", "register"]

# The extension's kinds of call.
_ALLREDUCE, _BROADCAST, _BARRIER, _ALLGATHER, _, _REDUCE_SCATTER, _REDUCE = range(7)
_OPS = {ReduceOp.SUM: Sum, ReduceOp.PRODUCT: Product, ReduceOp.MIN: Min, ReduceOp.MAX: Max}
_NUMPY = _NumPy()


@functools.cache
def register() -> None:
    """Registers the back end "halay" with Ray in this process.

    Call it in every process that names the back end. With `create_collective_group`, that includes
    the driver.
    """
    register_collective_backend("HALAY", HalayGroup)


class HalayGroup(BaseGroup):
    """A group of actors. Ray makes it and calls it; use the functions of `ray.util.collective`.

    Ray passes lists with an entry for each device. Halay takes one device, so each has one entry.
    """

    def __init__(self, world_size: int, rank: int, group_name: str) -> None:
        super().__init__(world_size, rank, group_name)
        exchange = TicketExchange(group_name)
        try:
            self._world = Member((rank, world_size, exchange.share)).world()
        finally:
            exchange.close()
        self._group = OrderedGroup(self._world.everyone(), f'group "{group_name}"')
        # A later group of this name must not find this one's ticket.
        self.barrier()

    @classmethod
    def backend(cls) -> str:
        """Returns the name under which the back end is registered."""
        return "HALAY"

    @classmethod
    def check_backend_availability(cls) -> bool:
        """Returns True, since the back end needs no other library."""
        return True

    def destroy_group(self) -> None:
        """Leaves the group."""
        self._world.shutdown()

    def allreduce(self, tensors: Sequence[Any], options: Any) -> None:
        """Combines all ranks' tensors in place."""
        self._call(_ALLREDUCE, tensors, None, _OPS[options.reduceOp])

    def reduce(self, tensors: Sequence[Any], options: Any) -> None:
        """Combines all ranks' tensors into that of the root."""
        self._call(_REDUCE, tensors, None, _OPS[options.reduceOp], options.root_rank)

    def broadcast(self, tensors: Sequence[Any], options: Any) -> None:
        """Overwrites the tensor with that of the root."""
        self._call(_BROADCAST, tensors, None, Sum, options.root_rank)

    def barrier(self, options: Any = None) -> None:
        """Returns once all ranks have called it."""
        self._group.start(_BARRIER, [], None, Sum, 0, 0, True)

    def allgather(self, lists: Sequence[Any], tensors: Sequence[Any], options: Any) -> None:
        """Fills the list with every rank's tensor, in rank order."""
        rows = self._rows_for(_ALLGATHER, lists[0], tensors[0])
        self._call(_ALLGATHER, tensors, rows)
        for rank, part in enumerate(lists[0]):
            _framework_of(part).assign(part, rows[rank])

    def reducescatter(self, tensors: Sequence[Any], lists: Sequence[Any], options: Any) -> None:
        """Combines all ranks' lists, and writes this rank's entry into the tensor."""
        rows = self._rows_for(_REDUCE_SCATTER, lists[0], tensors[0])
        for rank, part in enumerate(lists[0]):
            _framework_of(part).assign(rows[rank, ...], part)
        self._call(_REDUCE_SCATTER, [rows], tensors[0], _OPS[options.reduceOp])

    def send(self, tensors: Sequence[Any], options: Any) -> None:
        """Sends the tensor to another rank."""
        framework = _framework_of(tensors[0])
        dense = framework.dense(_only(tensors))
        place = framework.place([dense])
        if handle := self._group.send(framework.lend(dense), options.dst_rank, 0, place.stream):
            place.track(handle).wait()

    def recv(self, tensors: Sequence[Any], options: Any) -> None:
        """Overwrites the tensor with the one that another rank sends."""
        framework = _framework_of(tensors[0])
        dense = framework.dense(_only(tensors), to_write=True)
        place = framework.place([dense])
        handle = self._group.receive(framework.lend(dense), options.src_rank, 0, place.stream)
        place.track(handle).wait()
        if dense is not tensors[0]:
            framework.assign(tensors[0], dense)

    def _call(
        self, kind: int, tensors: Sequence[Any], output: Any, op: int = Sum, root: int = 0
    ) -> None:
        """With no `output`, it works in place."""
        try:
            tensor = _only(tensors)
            framework, result = _framework_of(tensor), tensor if output is None else output
            # What is only sent may be read-only, as arrays from Ray's object store are.
            if kind in (_BROADCAST, _REDUCE) and (root == self.rank) == (kind == _BROADCAST):
                result = _writable(result)
            dense = framework.dense(result, to_write=True)
            inputs, outputs = [framework.lend(dense)], None
            if output is not None:
                inputs, outputs = [framework.lend(framework.dense(tensor))], inputs
            place = framework.place([dense])
            blocks = place is ON_HOST
            handle = self._group.start(kind, inputs, outputs, op, root, place.stream, blocks)
        except ValueError:
            # The next call must not pass for this one.
            self._group.note_refusal(kind)
            raise
        if handle is not None:
            place.track(handle).wait()
        if dense is not result:
            framework.assign(result, dense)

    def _rows_for(self, kind: int, parts: Sequence[Any], like: Any) -> Any:
        """One tensor with room for all of `parts`."""
        for part in parts:
            if (part.shape, part.dtype) != (like.shape, like.dtype):
                self._group.note_refusal(kind)
                raise ValueError(
                    f"the list has a tensor of {part.dtype} {list(part.shape)}, and the other "
                    f"argument is {like.dtype} {list(like.shape)}; make them all alike"
                )
        shape = (len(parts), *like.shape)
        is_array = isinstance(like, np.ndarray)
        return np.empty(shape, like.dtype) if is_array else like.new_empty(shape)


def _only(tensors: Sequence[Any]) -> Any:
    if len(tensors) != 1:
        raise ValueError("Halay has one device for each rank; use the calls without _multigpu")
    return tensors[0]


def _writable(tensor: Any) -> Any:
    is_read_only = isinstance(tensor, np.ndarray) and not tensor.flags.writeable
    return tensor.copy() if is_read_only else tensor


def _framework_of(tensor: Any) -> Framework[Any]:
    if isinstance(tensor, np.ndarray):
        return _NUMPY
    if isinstance(tensor, getattr(sys.modules.get("torch"), "Tensor", ())):
        return _torch()
    raise ValueError(f"Halay takes NumPy's arrays and PyTorch's tensors, and not {type(tensor)}")


@functools.cache
def _torch() -> Framework[Any]:
    from halay.torch._tensors import TENSORS

    return TENSORS
