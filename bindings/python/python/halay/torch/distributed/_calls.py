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

from halay._basics import Sum
from halay._compression import Codec
from halay._eager import ON_HOST, Placement
from halay._native import DirectCall, Group, Handle, OrderedGroup, Output, Overlap
from halay.torch._storage import HOLDER, can_hold
from halay.torch._streams import GpuCall
from halay.torch._tensors import TENSORS
from halay.torch.distributed._work import SENT, Call, Coalesced, OnGpu, find_site, reword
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
Tensors = Sequence[Tensor]
# The operation, the root, whether the call waits, its sizes, and its compression.
How = tuple[int, int, bool, "Sizes | None", Codec]


class Calls:
    """Starts one group's calls."""

    call_type: type[Call] = Call
    # Whether PyTorch takes None from a call that has waited.
    may_block = True

    def __init__(self, owner: OwnedWorld, group: Group, label: str, *, via_host: bool) -> None:
        """With `via_host`, tensors on a GPU are copied to the host and back, as Gloo does."""
        self.label, self.rank, self.size = label, group.rank, group.size
        self.group = OrderedGroup(group, label)
        self._set, self._via_host = group, via_host
        self._side_stream: Any = None
        self.worker = owner.worker("halay-futures")
        self._profiler = owner.worker("halay-profiler")
        # The calls whose results have yet to be copied.
        self._copying: dict[int, Call] = {}
        self._coalesced: Coalesced | None = None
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
        codec: Codec = None,
    ) -> Call | None:
        """With no `outputs`, it works in place, or allocates them if it has `sizes`.

        `given` is the caller's inputs and results, if those are not the tensors that travel.
        """
        blocks = self.may_block and not options.asyncOp
        shown, results = given or (inputs, outputs or inputs)
        copies: Copies = []
        try:
            in_place = outputs is None and sizes is None
            sources = [self._dense(tensor, kind, copies if in_place else None) for tensor in inputs]
            targets = [self._dense(tensor, kind, copies) for tensor in outputs or ()]
            is_all = blocks and not (then or copies or _profiler_enabled())
            how = op, root, is_all, sizes, codec
            try:
                place, handle = self._start(kind, sources, targets, results, how)
            except Overlap:
                place, handle = self._start_again(kind, sources, targets, results, how)
        except (RuntimeError, ValueError) as error:
            self.group.note_refusal(kind)
            reword(error, (_NAMES[kind], self.label, shown, find_site()))
            raise
        if handle is None:
            return None
        then = self._conclude(_NAMES[kind], shown, copies, then)
        description = _NAMES[kind], self.label, shown, find_site()
        on_gpu = self._on_gpu(results, place is not ON_HOST)
        call = self.call_type(place.track(handle), results, description, self.worker, then, on_gpu)
        if blocks:
            call.wait()
            return None
        if then is not None:
            self._copying[id(call)] = call
            self.worker.run(lambda: self._copy_aside(call))
        return self._coalesce(call)

    def start_coalescing(self) -> None:
        self._coalesced = Coalesced()

    def end_coalescing(self) -> Call:
        """Stands for the calls since `start_coalescing`, which started as they were made."""
        handle, self._coalesced = self._coalesced or Coalesced(), None
        results = [tensor for call in handle.calls for tensor in call.results]
        description, on_gpu = (
            ("coalesced calls", self.label, (), None),
            self._on_gpu(results, False),
        )
        return self.call_type(handle, results, description, self.worker, None, on_gpu)

    def adopt(self, output: Output, like: Tensor) -> Tensor:
        """What a call has allocated for the input `like`."""
        return TENSORS.adopt(output, like).to(like.device)

    def barrier(self, options: Any) -> Call | None:
        """It finishes after the collectives before it, and after the current stream's work."""
        earlier, gpu = list(self._copying.values()), None if self._via_host else _open_gpu(options)
        if gpu is not None:
            torch.cuda.current_stream(gpu).synchronize()

        def then(_: object) -> None:
            for call in earlier:
                call.finish_aside()
            if self._side_stream is not None:
                self._side_stream.synchronize()
            self._set.wait_for_gpu()

        return self.collective(BARRIER, options, [], then=then if earlier or gpu else None)

    def message(self, name: str, tensor: Tensor, peer: int | None, tag: int) -> Work:
        """If a received one needs a copy, the wait for it makes that."""
        copies: Copies = []
        try:
            post = self.group.send if name == "send" else self.group.receive
            dense = self._dense(tensor, BROADCAST, None if name == "send" else copies)
            place, lent = _place([dense], [tensor]), _lend(dense)
            try:
                handle = post(lent, peer, tag % 2**32, place.stream)
            except Overlap:
                self.group.wait_for_started()
                handle = post(lent, peer, tag % 2**32, place.stream)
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
        description, on_gpu = (
            (name, self.label, [tensor], find_site()),
            self._on_gpu([tensor], False),
        )
        call = self.call_type(place.track(handle), [tensor], description, self.worker, then, on_gpu)
        return self._coalesce(call)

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

    def _copy_aside(self, call: Call) -> None:
        call.finish_aside()
        del self._copying[id(call)]

    def _coalesce(self, call: Call) -> Call:
        if self._coalesced is not None:
            self._coalesced.calls.append(call)
        return call

    def _start(
        self, kind: int, sources: Tensors, targets: Tensors, results: Tensors, how: How
    ) -> tuple[Placement, Handle | None]:
        (op, root, blocks, sizes, codec), place = how, _place(sources, targets, results)
        lent, written = list(map(_lend, sources)), list(map(_lend, targets)) or None
        start = self.group.start
        return place, start(
            kind, lent, written, op, root, place.stream, blocks, sizes, place.allocate, codec
        )

    def _start_again(
        self, kind: int, sources: Tensors, targets: Tensors, results: Tensors, how: How
    ) -> tuple[Placement, Handle | None]:
        """An earlier call has a tensor, or an input lies within its output."""
        self.group.wait_for_started()
        try:
            return self._start(kind, sources, targets, results, how)
        except Overlap:
            if not targets:
                raise
        return self._start(kind, [source.clone() for source in sources], targets, results, how)

    def _on_gpu(self, results: Tensors, may_use_nccl: bool) -> OnGpu | None:
        if not (results and results[0].is_cuda):
            return None
        if self._side_stream is None:
            # PyTorch deals out a few streams of each priority in turn, and programs take the other.
            self._side_stream = torch.cuda.Stream(results[0].device, priority=-1)
        return OnGpu(self._side_stream, self._set.uses_nccl if may_use_nccl else bool)

    def _dense(self, tensor: Tensor, kind: int, copies: Copies | None) -> Tensor:
        """`tensor` or a copy, as the extension takes it. A written copy is added to `copies`."""
        if (
            tensor.dtype in _LENT_AS_THEY_ARE
            and (tensor.is_cpu or not self._via_host)
            and tensor.is_contiguous()
            and not tensor.is_neg()
        ):
            return tensor
        dense = TENSORS.dense(tensor).detach().resolve_conj()
        dense = dense.cpu() if self._via_host else dense
        if copies is not None and dense.data_ptr() != tensor.data_ptr():
            copies.append((tensor, dense))
        if dense.is_complex():
            dense = torch.view_as_real(dense)
        elif dense.dtype not in _NUMBERS and dense.dtype is not torch.bool:
            if kind in (ALLREDUCE, REDUCE, REDUCE_SCATTER):
                raise ValueError(f"{dense.dtype} can be moved but not reduced; cast the tensor")
            # Not uint8, which may be an object and so is kept off RDMA.
            dense = dense.reshape(-1).view(torch.int8)
        return dense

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


_lend = TENSORS.lend


def _place(lent: Tensors, *more: Tensors) -> Placement:
    """`more` are the others that the call, or what follows it, uses."""
    if not lent or lent[0].is_cpu:
        return ON_HOST
    return TENSORS.place([*lent, *(tensor for tensors in more for tensor in tensors)])


def _open_gpu(options: Any) -> torch.device | None:
    """The one that a barrier waits for. A GPU that this process has not opened has no work."""
    if not torch.cuda.is_initialized():
        return None
    given = getattr(options, "device_ids", None)
    known = None if GpuCall.device is None else GpuCall.device.index
    number = given[0] if given else torch.cuda.current_device() if known is None else known
    return torch.device("cuda", number) if torch._C._cuda_hasPrimaryContext(number) else None
