"""From PyTorch's tensors to one ordered call or one message of Halay's."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, Callable

import torch
from torch import Tensor
from torch._C._distributed_c10d import Work
from torch.autograd import _profiler_enabled
from torch.distributed import ReduceOp
from torch.utils.dlpack import to_dlpack

from halay._basics import Sum
from halay._native import DirectCall, Group, OrderedGroup, Output, Overlap
from halay.torch._storage import HOLDER, can_hold, hold
from halay.torch._tensors import TENSORS
from halay.torch.distributed._work import SENT, Call, find_site, reword
from halay.torch.distributed._world import OwnedWorld

NAME = "halay"

# The extension's kinds of call, and their names in PyTorch's profiler.
ALLREDUCE, BROADCAST, BARRIER, ALLGATHER, ALLTOALL, REDUCE_SCATTER, REDUCE, GATHER, SCATTER = range(
    9
)
_NAMES = ["all_reduce", "broadcast", "barrier", "all_gather", "all_to_all", "reduce_scatter"]
_NAMES += ["reduce", "gather", "scatter"]

_NUMBERS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_NUMBERS |= {torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_NUMBERS |= {getattr(torch, f"uint{bits}", torch.uint8) for bits in (16, 32, 64)}
_LENT_AS_THEY_ARE = _NUMBERS if can_hold() else set()

Then = Callable[[list[Output]], object]
# The bytes for each rank where this one deals them out, and those that must come from each.
Sizes = tuple["list[int] | None", "list[int] | None"]
# A tensor of the caller's, and what the call writes in its place.
Copies = list[tuple[Tensor, Tensor]]


class Calls:
    """Starts one group's calls."""

    call_type: type[Call] = Call
    # Whether PyTorch takes None from a call that has waited.
    may_block = True

    def __init__(self, owner: OwnedWorld, group: Group, label: str, *, via_host: bool) -> None:
        """With `via_host`, tensors on a GPU are copied to the host and back, as Gloo does."""
        self.label, self.rank, self.size = label, group.rank, group.size
        self.group = OrderedGroup(group, label)
        self._owner, self._via_host = owner, via_host
        self.worker = owner.worker("halay-futures")
        self._profiler = owner.worker("halay-profiler")
        # The calls whose results have yet to be copied.
        self._copying: dict[int, Call] = {}
        owner.add(self.group)

    def close(self) -> None:
        self.worker.close()
        self._profiler.close()

    def collective(
        self,
        kind: int,
        options: Any,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor] | None = None,
        op: int = Sum,
        root: int = 0,
        sizes: Sizes | None = None,
        then: Then | None = None,
        given: tuple[Sequence[Tensor], Sequence[Tensor]] | None = None,
    ) -> Call | None:
        """With no `outputs`, it works in place, or allocates them if it has `sizes`.

        `given` is the caller's inputs and results, if those are not the tensors that travel.
        """
        blocks = self.may_block and not options.asyncOp
        copies: Copies = []
        try:
            in_place = outputs is None and sizes is None
            lent = [self._lend(tensor, kind, copies if in_place else None) for tensor in inputs]
            targets = outputs and [self._lend(tensor, kind, copies) for tensor in outputs]
            is_on_gpu = inputs and inputs[0].is_cuda and not self._via_host
            stream = TENSORS.stream(inputs) if is_on_gpu else 0
            is_all = blocks and not (then or copies or _profiler_enabled())
            try:
                handle = self.group.start(kind, lent, targets, op, root, stream, is_all, sizes)
            except Overlap:
                # An earlier call has a tensor, or an input lies within its output.
                self.group.wait_for_started()
                if outputs:
                    lent = [self._lend(tensor.clone(), kind, None) for tensor in inputs]
                handle = self.group.start(kind, lent, targets, op, root, stream, is_all, sizes)
        except (RuntimeError, ValueError) as error:
            self.group.note_refusal(kind)
            reword(error, (_NAMES[kind], self.label, given[0] if given else inputs, find_site()))
            raise
        if handle is None:
            return None
        shown, results = given or (inputs, outputs or inputs)
        then = self._conclude(_NAMES[kind], shown, copies, then)
        call = self.call_type(
            handle, results, (_NAMES[kind], self.label, shown, find_site()), self.worker, then
        )
        if blocks:
            call.wait()
            return None
        if then is not None:
            self._copying[id(call)] = call
            self.worker.run(lambda: (call.is_success(), self._copying.pop(id(call))))
        return call

    def adopt(self, output: Output, like: Tensor) -> Tensor:
        """What a call has allocated for the input `like`."""
        return TENSORS.adopt(output, like[:0].cpu() if self._via_host else like).to(like.device)

    def barrier(self, options: Any) -> Call | None:
        """As with Gloo, the collectives before it are finished when it is."""
        earlier = list(self._copying.values())
        then = (lambda _: [call.is_success() for call in earlier]) if earlier else None
        return self.collective(BARRIER, options, [], then=then)

    def message(self, name: str, tensor: Tensor, peer: int | None, tag: int) -> Work:
        """It goes through host memory. A copy of a received one is made by the wait for it."""
        copies: Copies = []
        try:
            if name == "send":
                post, lent = self.group.send, self._lend(tensor, BROADCAST, None, True)
            else:
                post, lent = self.group.receive, self._lend(tensor, BROADCAST, copies, True)
            try:
                handle = post(lent, peer, tag % 2**32)
            except Overlap:
                self.group.wait_for_started()
                handle = post(lent, peer, tag % 2**32)
        except (RuntimeError, ValueError) as error:
            reword(error, (name, self.label, [tensor], find_site()))
            raise
        then = None
        if copies or _profiler_enabled():
            then = self._conclude("recvAnySource" if peer is None else name, [tensor], copies, None)
        if handle is None:
            if then is not None:
                then([])
            return SENT
        return self.call_type(
            handle, [tensor], (name, self.label, [tensor], find_site()), self.worker, then
        )

    def directly(self, kind: int, method: Callable[..., Any]) -> Callable[..., Any]:
        """`method`, but with no Python for the commonest calls."""
        if not can_hold():
            return method
        torch_parts = SimpleNamespace(
            method=method,
            reword=lambda error, input: reword(
                error, (_NAMES[kind], self.label, [input], find_site())
            ),
            holder=HOLDER,
            is_profiling=_profiler_enabled,
            sum=ReduceOp(ReduceOp.SUM),
        )
        return DirectCall(self.group, kind, Tensor.__dlpack_c_exchange_api__, torch_parts)

    def _lend(
        self, tensor: Tensor, kind: int, copies: Copies | None, to_host: bool = False
    ) -> object:
        """The extension's view of `tensor` or of a copy. A written copy is added to `copies`."""
        if (
            tensor.dtype in _LENT_AS_THEY_ARE
            and tensor.is_cpu
            and tensor.is_contiguous()
            and not tensor.is_neg()
        ):
            return to_dlpack(tensor), hold(tensor.untyped_storage())
        dense = TENSORS.dense(tensor).detach().resolve_conj()
        dense = dense.cpu() if to_host or self._via_host else dense
        if copies is not None and dense.data_ptr() != tensor.data_ptr():
            copies.append((tensor, dense))
        if dense.is_complex():
            dense = torch.view_as_real(dense)
        elif dense.dtype not in _NUMBERS and dense.dtype is not torch.bool:
            if kind in (ALLREDUCE, REDUCE, REDUCE_SCATTER):
                raise ValueError(f"{dense.dtype} can be moved but not reduced; cast the tensor")
            # Not uint8, which may be an object and so is kept off RDMA.
            dense = dense.reshape(-1).view(torch.int8)
        return TENSORS.lend(dense)

    def _conclude(
        self, name: str, shown: Sequence[Tensor], copies: Copies, then: Then | None
    ) -> Then | None:
        """All that must follow a call, if anything must."""
        event = None
        if _profiler_enabled():
            event = torch.autograd._record_function_with_args_enter(f"{NAME}:{name}", *shown)
        elif not copies:
            return then

        def conclude(outputs: list[Output]) -> None:
            for target, source in copies:
                TENSORS.assign(target, source)
            if then is not None:
                then(outputs)
            if event is not None:
                self._end_event(event)

        return conclude

    def _end_event(self, event: object) -> None:
        """The profiler takes an event for asynchronous only if another thread ends it."""
        ended = threading.Event()

        def end() -> None:
            torch.autograd._record_function_with_args_exit(event)
            ended.set()

        self._profiler.run(end)
        ended.wait()
