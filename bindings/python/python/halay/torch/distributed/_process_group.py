"""The same calls before PyTorch 2.14, where Python can only stand in for a whole process group."""

from __future__ import annotations

from collections import OrderedDict
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from halay.torch.distributed._backend import GroupState
from halay.torch.distributed._calls import Calls, Tensors
from halay.torch.distributed._collectives import Collectives, Started
from halay.torch.distributed._work import Call

# Beyond this many, finished calls that nobody waits for are let go.
_MOST_UNCLAIMED = 64
_unclaimed: OrderedDict[int, Call] = OrderedDict()


class _KeptCall(Call):
    """PyTorch's C++ does not keep the Python half of a call alive."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        _unclaimed[id(self)] = self
        if len(_unclaimed) > _MOST_UNCLAIMED:
            key, oldest = _unclaimed.popitem(last=False)
            if not oldest.is_completed():
                _unclaimed[key] = oldest

    def wait(self, timeout: timedelta | None = None) -> bool:
        _unclaimed.pop(id(self), None)
        return super().wait(timeout)

    def get_future(self) -> Future[list[Tensor]]:
        _unclaimed.pop(id(self), None)
        return super().get_future()


class _KeptCalls(Calls):
    call_type, may_block = _KeptCall, False


def _reducing(options: Any) -> Any:
    """A script may give a group's method an operation alone, or nothing."""
    reduce_op = dist.ReduceOp.SUM if options is None else options
    if not isinstance(reduce_op, (dist.ReduceOp, dist.ReduceOp.RedOpType)):
        return options
    return SimpleNamespace(reduceOp=dist.ReduceOp(getattr(reduce_op, "op", reduce_op)))


def _listed(tensors: Tensor | Tensors) -> Tensors:
    return [tensors] if isinstance(tensors, Tensor) else tensors


class HalayGroup(GroupState, dist.ProcessGroup):
    """It is also its own back end, for the few callers that ask for one."""

    calls_type = _KeptCalls
    supports_coalescing = supports_splitting = False
    # PyTorch would keep these in back ends written in C++.
    group_name = group_desc = ""
    _start_coalescing, _end_coalescing = GroupState.start_coalescing, GroupState.end_coalescing

    def __init__(self, rank: int, size: int) -> None:
        dist.ProcessGroup.__init__(self, rank, size)

    def __del__(self) -> None:
        if not self._is_whole:
            self.shutdown()

    def _set_group_name(self, name: str) -> None:
        self.group_name = name

    def _set_group_desc(self, description: str) -> None:
        self.group_desc = description

    def _get_backend(self, device: object) -> HalayGroup:
        return self

    def allreduce(self, tensors: Tensor | Tensors, opts: Any = None) -> Started:
        return Collectives.allreduce(self, _listed(tensors), _reducing(opts))

    def broadcast(self, tensors: Tensor | Tensors, opts: Any = 0) -> Started:
        options = SimpleNamespace(rootRank=getattr(opts, "rootRank", opts))
        return Collectives.broadcast(self, _listed(tensors), options)

    def barrier(self, opts: Any = None) -> Started:
        return self.calls.barrier(opts)


def _add_method(name: str, current: str, tensor_arguments: int) -> None:
    method = getattr(Collectives, current)

    def call(self: HalayGroup, *arguments: Any, opts: Any = None) -> Any:
        options = _reducing(arguments[tensor_arguments] if arguments[tensor_arguments:] else opts)
        return method(self, *arguments[:tensor_arguments], options)

    setattr(HalayGroup, name, call)


# Each method's name, its name in 2.14, and how many arguments come before its options.
for _entry in [
    ("allreduce_coalesced", "allreduce_coalesced", 1),
    ("allgather", "allgather", 2),
    ("allgather_coalesced", "allgather_coalesced", 2),
    ("_allgather_base", "all_gather_single", 2),
    ("allgather_into_tensor_coalesced", "all_gather_single_coalesced", 2),
    ("reduce_scatter", "reduce_scatter", 2),
    ("_reduce_scatter_base", "reduce_scatter_single", 2),
    ("reduce_scatter_tensor_coalesced", "reduce_scatter_single_coalesced", 2),
    ("alltoall", "alltoall", 2),
    ("alltoall_base", "all_to_all_single", 4),
]:
    _add_method(*_entry)
