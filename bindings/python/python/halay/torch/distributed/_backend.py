"""A group's back end, which PyTorch's dispatcher calls for the devices that it serves."""

from __future__ import annotations

import functools
import inspect
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend, Work
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

from halay._native import Group
from halay.torch.distributed._calls import (
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    BROADCAST,
    NAME,
    REDUCE_SCATTER,
    Calls,
)
from halay.torch.distributed._collectives import Collectives, Started
from halay.torch.distributed._work import SENT, Call, forward_from_wrappers
from halay.torch.distributed._world import OwnedWorld

_DIRECT = {
    "allreduce": ALLREDUCE,
    "broadcast": BROADCAST,
    "all_gather_single": ALLGATHER,
    "reduce_scatter_single": REDUCE_SCATTER,
    "all_to_all_single": ALLTOALL,
}


class GroupState(Collectives):
    """This rank's part in one group, from its start to its end."""

    calls_type = Calls

    def join(
        self,
        owner: OwnedWorld,
        group: Group,
        label: str,
        timeout: timedelta,
        *,
        is_whole: bool,
        via_host: bool,
    ) -> None:
        self.owner, self._is_whole, self._via_host = owner, is_whole, via_host
        self._ranks = group.ranks
        self.calls = self.calls_type(owner, group, label, via_host=via_host)
        self.set_timeout(timeout)

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout
        self.calls.group.set_timeout(timeout.total_seconds())

    def start_coalescing(self, device: object = None) -> None:
        self.calls.start_coalescing()

    def end_coalescing(self, device: object = None) -> Work:
        return self.calls.end_coalescing()

    def shutdown(self) -> None:
        self.calls.close()
        if self._is_whole:
            self.owner.close()
        else:
            self.owner.release(self.calls.group)

    def abort(self) -> None:
        self.owner.world.abort(f"{self.calls.label} was aborted")


class HalayBackend(GroupState, Backend):
    # PyTorch's own properties would call themselves for ever.
    supports_splitting = property(lambda _: True)
    supports_coalescing = supports_time_estimate = supports_shrinking = property(lambda _: False)
    supports_reconfigure = supports_window = property(lambda _: False)

    def __init__(self, rank: int, size: int) -> None:
        Backend.__init__(self, rank, size)
        forward_from_wrappers()
        _hide_from_compiler()
        _name_in_ddp_logs()
        _replace_builtin_fp16_hook()

    def join(self, *arguments: Any, **keywords: Any) -> None:
        super().join(*arguments, **keywords)
        for name, kind in _DIRECT.items():
            setattr(self, name, self.calls.directly(kind, getattr(self, name)))

    def shutdown(self) -> None:
        # They refer to this from where the garbage collector cannot see.
        for name in _DIRECT:
            self.__dict__.pop(name, None)
        super().shutdown()

    def barrier(self, options: Any) -> Started:
        if options.asyncOp or options.timeout <= timedelta():
            return self.calls.barrier(options)
        call = self.calls.barrier(SimpleNamespace(asyncOp=True, device_ids=options.device_ids))
        assert call is not None
        call.wait(options.timeout)
        return None

    @property
    def options(self) -> Any:
        return Backend.Options(NAME, self._timeout)

    def split(self, store: object, ranks: list[int], options: Any) -> HalayBackend | None:
        group = self.owner.world.process_set([self._ranks[rank] for rank in ranks])
        if group is None:
            return None
        backend, label = HalayBackend(group.rank, group.size), f"a split of {self.calls.label}"
        backend.join(
            self.owner, group, label, options._timeout, is_whole=False, via_host=self._via_host
        )
        return backend

    def _get_sequence_number_for_group(self) -> int:
        return self.calls.group.counters()[0]

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from 0."""

    def perform_nocolor_split(self, device: object) -> None:
        """PyTorch calls it on the ranks outside a new group, which Halay does not need."""


@functools.cache
def _hide_from_compiler() -> None:
    """C++ calls these within a compiled model, where `torch.compile` would trace them."""
    frames = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for owner in Collectives, HalayBackend, Call, type(SENT), Work:
        for method in filter(inspect.isfunction, vars(owner).values()):
            frames.set_code_exec_strategy(method.__code__, strategy)


@functools.cache
def _name_in_ddp_logs() -> None:
    """DDP logs a back end's type, which has a name only for PyTorch's own."""
    original = DistributedDataParallel._get_ddp_logging_data

    def logging_data(model: DistributedDataParallel) -> dict[str, Any]:
        data: dict[str, Any] = original(model)
        if isinstance(model.process_group._get_backend(model.device), HalayBackend):
            data["backend_name"] = NAME
        return data

    DistributedDataParallel._get_ddp_logging_data = logging_data


@functools.cache
def _replace_builtin_fp16_hook() -> None:
    """It needs a future of a C++ list, which Python cannot make. PyTorch has it in Python too."""
    original = DistributedDataParallel._register_builtin_comm_hook

    def register(model: DistributedDataParallel, kind: object) -> None:
        backend = model.process_group._get_backend(model.device)
        if kind != dist.BuiltinCommHookType.FP16_COMPRESS or not isinstance(backend, HalayBackend):
            original(model, kind)
            return
        model.logger._set_comm_hook_name(str(kind))
        dist._register_comm_hook(model.reducer, model.process_group, fp16_compress_hook)

    DistributedDataParallel._register_builtin_comm_hook = register


@functools.cache
def can_subclass_backend() -> bool:
    """Python can from PyTorch 2.14 on."""
    try:
        type("Trial", (Backend,), {})(0, 1)
    except TypeError:
        return False
    return True
