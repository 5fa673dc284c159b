"""The process group, with the methods that each release of PyTorch looks for."""

from __future__ import annotations

import os
import weakref
from collections.abc import Sequence
from typing import Any, Callable, NoReturn

import torch.distributed as dist
from torch import Tensor

from halay._eager import Operation
from halay._native import Group, Member, World
from halay.torch._tensors import TENSORS
from halay.torch.distributed._collectives import Collectives
from halay.torch.distributed._messages import Messages
from halay.torch.distributed._work import Call, Lane, Unclaimed

NAME = "halay"
Tensors = Sequence[Tensor]


class OwnedWorld:
    """A world that ends with its last group, or at exit. PyTorch 2.1 tells a group of neither."""

    def __init__(self, member: Member) -> None:
        self.world = member.world()
        self._lanes: dict[tuple[Group, str], Lane] = {}
        self.close = weakref.finalize(self, _close, self.world, self._lanes, os.getpid())

    def lane(self, group: Group, name: str) -> Lane:
        key = group, name
        return self._lanes.get(key) or self._lanes.setdefault(key, Lane(name))


def _close(world: World, lanes: dict[tuple[Group, str], Lane], pid: int) -> None:
    if os.getpid() == pid:
        try:
            world.shutdown()
        finally:
            for lane in list(lanes.values()):
                lane.close()


class HalayGroup(dist.ProcessGroup):
    """It is also its own back end, for the few callers that ask for one."""

    supports_coalescing = supports_splitting = False
    # PyTorch would keep these in back ends written in C++.
    group_name = group_desc = ""

    def __init__(self, owner: OwnedWorld, group: Group | None, *, is_whole: bool) -> None:
        assert group is not None, "PyTorch makes a group only on its members"
        super().__init__(group.rank, group.size)
        self.owner, self._is_whole = owner, is_whole
        self._calls = Collectives(group)
        self._messages = Messages(group, lambda name: owner.lane(group, name))
        self._lane, self._unclaimed = owner.lane(group, "halay-futures"), Unclaimed()

    def getBackendName(self) -> str:
        return NAME

    def _set_group_name(self, name: str) -> None:
        self.group_name = name

    def _set_group_desc(self, description: str) -> None:
        self.group_desc = description

    def _get_backend(self, device: object) -> HalayGroup:
        return self

    def shutdown(self) -> None:
        if self._is_whole:
            self.owner.close()

    def abort(self) -> None:
        self.owner.world.abort("the process group was aborted")

    def allreduce(self, tensors: Tensor | Tensors, opts: Any = None) -> Call:
        tensors = _listed(tensors)
        return self._call(self._calls.allreduce(tensors, _op(opts)), tensors)

    def reduce(self, tensors: Tensors, opts: Any) -> Call:
        return self._call(self._calls.reduce(tensors, _op(opts), opts.rootRank), tensors)

    def broadcast(self, tensors: Tensor | Tensors, opts: Any = 0) -> Call:
        (tensor,) = _listed(tensors)
        return self._call(self._calls.broadcast(tensor, getattr(opts, "rootRank", opts)), [tensor])

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Call:
        (parts,), (input,) = outputs, inputs
        return self._call(self._calls.allgather_apart(parts, input), parts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Call:
        return self.all_gather_single_coalesced([output], [input])

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Call:
        return self._call(self._calls.allgather(outputs, inputs), outputs)

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Call:
        (output,), (parts,) = outputs, inputs
        return self._call(self._calls.reduce_scatter_apart(output, parts, _op(opts)), outputs)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Call:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Call:
        return self._call(self._calls.reduce_scatter(outputs, inputs, _op(opts)), outputs)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Call:
        return self._call(self._calls.alltoall_apart(outputs, inputs), outputs)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        expected: list[int],
        splits: list[int],
        opts: Any = None,
    ) -> Call:
        return self._call(self._calls.alltoall(output, input, expected, splits), [output])

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Call:
        parts, (input,) = outputs[0] if outputs else [], inputs
        return self._call(self._calls.gather(parts, input, opts.rootRank), parts or inputs)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Call:
        (output,), parts = outputs, inputs[0] if inputs else []
        return self._call(self._calls.scatter(output, parts, opts.rootRank), outputs)

    def barrier(self, opts: Any = None) -> Call:
        """As with Gloo, the collectives before it are finished when it is."""
        earlier, operation = list(self._unclaimed.calls.values()), self._calls.barrier()

        def finish() -> None:
            operation.wait()
            for call in earlier:
                call.result()

        return Call(operation.handle.is_done, finish, [], self._lane, self._unclaimed)

    def send(self, tensors: Tensors, peer: int, tag: int) -> Call:
        (tensor,) = tensors
        transfer = self._messages.send(tensor, peer, tag)
        return self._message(transfer.done, transfer.result, tensor)

    def recv(self, tensors: Tensors, peer: int, tag: int) -> Call:
        (tensor,) = tensors
        transfer = self._messages.receive(tensor, peer, tag)

        def finish() -> None:
            if (received := transfer.result()) is not tensor:
                TENSORS.assign(tensor, received)

        return self._message(transfer.done, finish, tensor)

    def recv_anysource(self, tensors: Tensors, tag: int) -> NoReturn:
        raise NotImplementedError("the back end halay cannot receive from any rank; give src")

    allreduce_coalesced = allreduce
    # Their names in earlier releases.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _call(self, operation: Operation, tensors: Tensors) -> Call:
        return Call(
            operation.handle.is_done, operation.wait, list(tensors), self._lane, self._unclaimed
        )

    def _message(
        self, is_done: Callable[[], bool], finish: Callable[[], object], tensor: Tensor
    ) -> Call:
        # A barrier must not wait for it: its other end may come after the barrier.
        return Call(is_done, finish, [tensor], self._lane, Unclaimed())


def _listed(tensors: Tensor | Tensors) -> Tensors:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _op(opts: Any) -> Any:
    return dist.ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)
