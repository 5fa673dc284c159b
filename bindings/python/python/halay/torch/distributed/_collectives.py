"""The methods of a back end, as PyTorch 2.14 names them.

A call on single tensors writes straight into them. One on a list of tensors, one for each rank,
joins or splits that list with a copy.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, Callable, Optional

import torch
from torch import Tensor
from torch.distributed import Work

from halay._basics import Average, BitAnd, BitOr, BitXor, Max, Min, Product, Sum
from halay._compression import Codec
from halay._native import Output
from halay.torch._tensors import TENSORS
from halay.torch.distributed._calls import (
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    BROADCAST,
    GATHER,
    NAME,
    REDUCE,
    REDUCE_SCATTER,
    SCATTER,
    Calls,
    Tensors,
)
from halay.torch.distributed._monitored_barrier import monitored_barrier
from halay.torch.distributed._work import Call

Started = Optional[Call]

_OPS = {"SUM": Sum, "AVG": Average, "MIN": Min, "MAX": Max, "PRODUCT": Product, "PREMUL_SUM": Sum}
_OPS.update(BAND=BitAnd, BOR=BitOr, BXOR=BitXor)


def _checked(kind: int) -> Callable[[Callable[..., Started]], Callable[..., Started]]:
    """For a method with checks of its own. The next call must not pass for a refused one."""

    def wrap(method: Callable[..., Started]) -> Callable[..., Started]:
        @functools.wraps(method)
        def checked(self: Collectives, *arguments: Any) -> Started:
            try:
                return method(self, *arguments)
            except Exception:
                self.calls.group.note_refusal(kind)
                raise

        return checked

    return wrap


class Collectives:
    calls: Calls
    _monitored_barriers = 0

    def getBackendName(self) -> str:
        return NAME

    def allreduce(self, tensors: Tensors, options: Any) -> Started:
        if tensors[0].is_sparse:
            return self.allreduce_sparse(tensors, options)
        if len(tensors) > 1:
            raise ValueError("all_reduce takes one tensor; for several, use all_reduce_coalesced")
        return self.allreduce_coalesced(tensors, options)

    @_checked(ALLREDUCE)
    def allreduce_coalesced(self, tensors: Tensors, options: Any) -> Started:
        op, inputs = _reduction(options, tensors)
        outputs = None if inputs is tensors else tensors
        return self.calls.collective(ALLREDUCE, options, inputs, outputs, op)

    @_checked(ALLGATHER)
    def allreduce_sparse(self, tensors: Tensors, options: Any) -> Started:
        """Every rank gathers the entries of all."""
        (tensor,), (op, (scaled,)) = tensors, _reduction(options, tensors)
        if op not in (Sum, Average):
            raise ValueError("the all_reduce of a sparse tensor takes SUM or AVG")
        indices, values = scaled.detach()._indices().t(), scaled.detach()._values()
        shape = indices.new_tensor([tensor.sparse_dim(), *tensor.shape])
        parts = [indices, values.reshape(-1).view(torch.uint8), shape]

        def then(outputs: list[Output]) -> None:
            all_indices, all_values, shapes = map(self.calls.adopt, outputs, parts)
            if shapes.tolist() != shape.tolist() * self.calls.size:
                raise RuntimeError(f"ranks disagree on the shape of a sparse {list(tensor.shape)}")
            all_indices = all_indices.view(-1, tensor.sparse_dim()).t().contiguous()
            all_values = all_values.view(values.dtype).view(all_indices.shape[1], *values.shape[1:])
            total = torch.sparse_coo_tensor(
                all_indices, all_values, tensor.shape, check_invariants=False
            ).coalesce()
            if op == Average:
                rounding = None if values.is_floating_point() else "trunc"
                total._values().div_(self.calls.size, rounding_mode=rounding)
            with torch.inference_mode(False), torch.no_grad():
                tensor.copy_(total.clone())

        return self.calls.collective(
            ALLGATHER, options, parts, sizes=(None, None), then=then, given=(tensors, tensors)
        )

    @_checked(REDUCE)
    def reduce(self, tensors: Tensors, options: Any) -> Started:
        (op, inputs), root = _reduction(options, tensors), options.rootRank
        is_kept = inputs is not tensors and root == self.calls.rank
        then = (lambda _: _fill(tensors, inputs)) if is_kept else None
        return self.calls.collective(
            REDUCE, options, inputs, None, op, root, then=then, given=(tensors, tensors)
        )

    def broadcast(self, tensors: Tensors, options: Any) -> Started:
        if len(tensors) > 1:
            raise ValueError("broadcast takes one tensor")
        return self.calls.collective(BROADCAST, options, tensors, None, Sum, options.rootRank)

    def all_gather_single(self, output: Tensor, input: Tensor, options: Any) -> Started:
        # FSDP's input is this rank's part of the output already.
        offset = input.data_ptr() - output.data_ptr()
        if (
            0 <= offset == self.calls.rank * input.nbytes
            and output.nbytes == self.calls.size * input.nbytes
            and input.is_contiguous()
            and output.is_contiguous()
        ):
            return self.calls.collective(ALLGATHER, options, [output], given=([input], [output]))
        return self.calls.collective(ALLGATHER, options, [input], [output])

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, options: Any
    ) -> Started:
        return self.calls.collective(ALLGATHER, options, inputs, outputs)

    @_checked(ALLGATHER)
    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, options: Any) -> Started:
        (parts,), (input,) = outputs, inputs
        is_even = len(set(self._sizes(parts, input))) == 1
        return self._collect(ALLGATHER, options, input, parts, is_even=is_even)

    @_checked(ALLGATHER)
    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, options: Any
    ) -> Started:
        """`outputs` has a list for each rank, with a tensor for each input."""
        if any(len(parts) != len(inputs) for parts in outputs):
            raise ValueError(
                f"each rank's list must have a tensor for each of {len(inputs)} inputs"
            )
        by_input = list(zip(*outputs))
        wholes = [_room_for(parts, input) for parts, input in zip(by_input, inputs)]
        return self.calls.collective(
            ALLGATHER,
            options,
            inputs,
            wholes,
            then=lambda _: list(map(_split, wholes, by_input)),
            given=(inputs, [part for parts in outputs for part in parts]),
        )

    @_checked(GATHER)
    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, options: Any) -> Started:
        parts, (input,) = outputs[0] if outputs else [], inputs
        if options.rootRank == self.calls.rank:
            return self._collect(GATHER, options, input, parts, options.rootRank)
        nothing = [input.new_empty(0)]
        return self.calls.collective(
            GATHER,
            options,
            inputs,
            nothing,
            Sum,
            options.rootRank,
            (None, None),
            given=(inputs, inputs),
        )

    @_checked(SCATTER)
    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], options: Any) -> Started:
        (output,), root = outputs, options.rootRank
        whole, sizes, parts = output.new_empty(0), None, inputs[0] if inputs else []
        if root == self.calls.rank:
            sizes, whole = self._sizes(parts, output), _join(parts)
        return self.calls.collective(
            SCATTER, options, [whole], outputs, Sum, root, (sizes, None), given=(parts, outputs)
        )

    def reduce_scatter_single(self, output: Tensor, input: Tensor, options: Any) -> Started:
        return self.reduce_scatter_single_coalesced([output], [input], options)

    @_checked(REDUCE_SCATTER)
    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, options: Any, codec: Codec = None
    ) -> Started:
        for output, input in zip(outputs, inputs):
            if input.numel() != self.calls.size * output.numel():
                raise ValueError(
                    f"reduce_scatter's input has {input.numel()} elements, which is not "
                    f"{self.calls.size} times its output's {output.numel()}"
                )
        op, inputs = _reduction(options, inputs)
        return self.calls.collective(REDUCE_SCATTER, options, inputs, outputs, op, codec=codec)

    @_checked(REDUCE_SCATTER)
    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], options: Any) -> Started:
        (output,), (parts,) = outputs, inputs
        is_even = len(set(self._sizes(parts, output))) == 1
        (op, whole), given = _reduction(options, [_join(parts)]), (parts, outputs)
        if parts[self.calls.rank].numel() != output.numel():
            raise ValueError("reduce_scatter's output is not as long as this rank's input")
        if is_even:
            return self.calls.collective(REDUCE_SCATTER, options, whole, outputs, op, given=given)
        share = whole[0].split([part.numel() for part in parts])[self.calls.rank]
        return self.calls.collective(
            ALLREDUCE, options, whole, None, op, then=lambda _: _fill(outputs, [share]), given=given
        )

    def all_to_all_single(
        self, output: Tensor, input: Tensor, expected: list[int], splits: list[int], options: Any
    ) -> Started:
        """`splits` and `expected` count rows. Empty, they mean equal parts."""
        if not (expected or splits):
            return self.calls.collective(ALLTOALL, options, [input], [output])
        sizes = _bytes_in(splits, input), _bytes_in(expected, output)
        return self.calls.collective(ALLTOALL, options, [input], [output], sizes=sizes)

    @_checked(ALLTOALL)
    def alltoall(self, outputs: Tensors, inputs: Tensors, options: Any) -> Started:
        sizes = self._sizes(inputs, inputs[0]), self._sizes(outputs, inputs[0])
        whole = _room_for(outputs, inputs[0])
        return self.calls.collective(
            ALLTOALL,
            options,
            [_join(inputs)],
            [whole],
            sizes=sizes,
            then=lambda _: _split(whole, outputs),
            given=(inputs, outputs),
        )

    def barrier(self, options: Any) -> Started:
        return self.calls.barrier(options)

    def monitored_barrier(self, options: Any, wait_all_ranks: bool = False) -> None:
        self._monitored_barriers += 1
        seconds = getattr(options, "timeout", options).total_seconds()
        monitored_barrier(self.calls, self._monitored_barriers, seconds, wait_all_ranks)

    def send(self, tensors: Tensors, peer: int, tag: int) -> Work:
        (tensor,) = tensors
        return self.calls.message("send", tensor, peer, tag)

    def recv(self, tensors: Tensors, peer: int | None, tag: int) -> Work:
        (tensor,) = tensors
        return self.calls.message("recv", tensor, peer, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        (tensor,) = tensors
        return self.calls.message("recv", tensor, None, tag)

    def _collect(
        self,
        kind: int,
        options: Any,
        input: Tensor,
        parts: Tensors,
        root: int = 0,
        is_even: bool = False,
    ) -> Started:
        """Fills `parts` with each rank's `input`."""
        sizes, whole = (None, self._sizes(parts, input)), _room_for(parts, input)
        return self.calls.collective(
            kind,
            options,
            [input],
            [whole],
            root=root,
            sizes=None if is_even else sizes,
            then=lambda _: _split(whole, parts),
            given=([input], parts),
        )

    def _sizes(self, parts: Tensors, like: Tensor) -> list[int]:
        """The bytes of a list that has a tensor for each rank."""
        if len(parts) != self.calls.size:
            raise ValueError(
                f"the list has {len(parts)} tensors, and the group {self.calls.size} ranks"
            )
        if any(part.dtype is not like.dtype for part in parts):
            raise ValueError(f"a tensor of the list is not of {like.dtype}; give all one type")
        return [part.nbytes for part in parts]


def _reduction(options: Any, inputs: Tensors) -> tuple[int, Tensors]:
    """Halay's operation, and what it applies to. Each rank may have its own factor."""
    reduce_op = options.reduceOp
    name = reduce_op.op.name
    if name not in _OPS or (_OPS[name] not in (Sum, Average) and inputs[0].is_complex()):
        raise ValueError(f"ReduceOp.{name} does not apply to {inputs[0].dtype}")
    if name == "PREMUL_SUM":
        factor = reduce_op.__getstate__()[1]
        factor = factor.reshape(()) if isinstance(factor, Tensor) else factor
        inputs = [(input.detach() * factor).to(input.dtype) for input in inputs]
    return _OPS[name], inputs


def _bytes_in(rows: list[int], tensor: Tensor) -> list[int] | None:
    row_bytes = math.prod(tensor.shape[1:]) * tensor.element_size()
    return [count * row_bytes for count in rows] or None


def _join(parts: Tensors) -> Tensor:
    return torch.cat([part.detach().reshape(-1) for part in parts])


def _room_for(parts: Tensors, like: Tensor) -> Tensor:
    return like.new_empty(sum(part.numel() for part in parts))


def _split(whole: Tensor, parts: Tensors) -> None:
    _fill(parts, whole.split([part.numel() for part in parts]))


def _fill(targets: Tensors, sources: Tensors) -> None:
    for target, source in zip(targets, sources):
        TENSORS.assign(target, source.reshape(target.shape))
