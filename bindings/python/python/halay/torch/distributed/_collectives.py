"""The collectives of `torch.distributed`, which fill the caller's tensors, in terms of Halay's."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Callable

import torch
from torch import Tensor

from halay._basics import Average, BitAnd, BitOr, BitXor, Max, Min, Product, Sum
from halay._eager import Operation
from halay._native import Group
from halay._process_sets import Channel, ProcessSet
from halay.torch._sparse import start_sparse
from halay.torch._tensors import TENSORS

_OPS = {"SUM": Sum, "AVG": Average, "MIN": Min, "MAX": Max, "PRODUCT": Product}
_OPS.update(BAND=BitAnd, BOR=BitOr, BXOR=BitXor)
_UNSCALED = (1.0, 1.0)


def _noting_refusals(method: Callable[..., Operation]) -> Callable[..., Operation]:
    """For a method with checks of its own. The next call must not pass for the refused one."""

    @functools.wraps(method)
    def checked(self: Collectives, *args: Any) -> Operation:
        try:
            return method(self, *args)
        except Exception:
            self._channel.order.note_refusal()
            raise

    return checked


class Collectives:
    """Each method starts a call, whose `wait` puts the results in place."""

    def __init__(self, group: Group) -> None:
        self._set = ProcessSet(range(group.size))
        self._channel = self._set._channel = Channel(group, list(range(group.size)))
        self._rank, self._size = group.rank, group.size

    @_noting_refusals
    def allreduce(self, tensors: Sequence[Tensor], reduce_op: Any) -> Operation:
        op = _op_of(reduce_op)
        if len(tensors) == 1 and tensors[0].is_sparse:
            operation = start_sparse(tensors[0], None, op, self._set)
            return _then(operation, lambda total: tensors[0].copy_(total.coalesce()))
        return TENSORS.allreduce(tensors, None, op, _UNSCALED, self._set, in_place=True)

    def reduce(self, tensors: Sequence[Tensor], reduce_op: Any, root: int) -> Operation:
        if self._rank != root:
            tensors = [tensor.detach().clone() for tensor in tensors]
        return self.allreduce(tensors, reduce_op)

    def broadcast(self, tensor: Tensor, root: int) -> Operation:
        return TENSORS.broadcast(tensor, root, None, self._set, in_place=True)

    def allgather(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Operation:
        """Each output takes all ranks' parts of one input."""
        operation = TENSORS.allgather(list(map(_flat, inputs)), None, self._set)
        return _then(operation, lambda wholes: _fill(outputs, wholes))

    @_noting_refusals
    def allgather_apart(self, outputs: Sequence[Tensor], input: Tensor) -> Operation:
        """Each output takes one rank's input."""
        self._check_one_each(outputs)
        operation = TENSORS.allgather([_flat(input)], None, self._set)
        return Operation(
            operation.handle,
            lambda got: _fill(outputs, operation.finish(got)[0].split(got[0].rows)),
        )

    @_noting_refusals
    def reduce_scatter(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], reduce_op: Any
    ) -> Operation:
        for output, input in zip(outputs, inputs):
            if input.numel() != self._size * output.numel():
                raise ValueError(
                    f"reduce_scatter's input has {input.numel()} elements, which is not "
                    f"{self._size} times its output's {output.numel()}"
                )
        op = _op_of(reduce_op)
        if op in (Sum, Average):
            operation = TENSORS.reducescatter(
                list(map(_flat, inputs)), None, op, _UNSCALED, self._set
            )
            return _then(operation, lambda shares: _fill(outputs, shares))
        wholes = [_flat(input).clone() for input in inputs]
        shares = [whole.tensor_split(self._size)[self._rank] for whole in wholes]
        return _then(self.allreduce(wholes, reduce_op), lambda _: _fill(outputs, shares))

    @_noting_refusals
    def reduce_scatter_apart(
        self, output: Tensor, inputs: Sequence[Tensor], reduce_op: Any
    ) -> Operation:
        self._check_one_each(inputs)
        whole, lengths = torch.cat(list(map(_flat, inputs))), [input.numel() for input in inputs]
        if len(set(lengths)) == 1:
            return self.reduce_scatter([output], [whole], reduce_op)
        share = whole.split(lengths)[self._rank]
        return _then(self.allreduce([whole], reduce_op), lambda _: _fill([output], [share]))

    def alltoall(
        self, output: Tensor, input: Tensor, expected: Sequence[int], splits: Sequence[int]
    ) -> Operation:
        """`splits` and `expected` count rows. Empty, they mean equal parts."""

        def put(result: tuple[Tensor, Tensor]) -> None:
            rows, counts = result
            if expected and counts.tolist() != list(expected):
                raise RuntimeError(
                    f"output_split_sizes is {list(expected)}, but the ranks sent {counts.tolist()}"
                )
            _fill([output], [rows])

        return _then(TENSORS.alltoall(input, list(splits) or None, None, self._set), put)

    @_noting_refusals
    def alltoall_apart(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Operation:
        self._check_one_each(outputs)
        self._check_one_each(inputs)
        whole, lengths = torch.cat(list(map(_flat, inputs))), [input.numel() for input in inputs]
        operation = TENSORS.alltoall(whole, lengths, None, self._set)
        return _then(operation, lambda result: _fill(outputs, result[0].split(result[1].tolist())))

    def gather(self, outputs: Sequence[Tensor], input: Tensor, root: int) -> Operation:
        nothing = [input.new_empty(0)] * self._size
        inputs = [*nothing[:root], input, *nothing[root + 1 :]]
        return self.alltoall_apart(outputs if self._rank == root else nothing, inputs)

    def scatter(self, output: Tensor, inputs: Sequence[Tensor], root: int) -> Operation:
        nothing = [output.new_empty(0)] * self._size
        outputs = [*nothing[:root], output, *nothing[root + 1 :]]
        return self.alltoall_apart(outputs, inputs if self._rank == root else nothing)

    def barrier(self) -> Operation:
        with self._channel.order as call:
            handle = self._channel.group.barrier(call)
        return Operation(handle, lambda _: None)

    def _check_one_each(self, tensors: Sequence[Tensor]) -> None:
        if len(tensors) != self._size:
            raise ValueError(
                f"the list has {len(tensors)} tensors, and the group {self._size} ranks"
            )


def _op_of(reduce_op: Any) -> int:
    name = str(getattr(reduce_op, "op", reduce_op).name)
    if name not in _OPS:
        raise ValueError(f"the back end halay lacks ReduceOp.{name}; scale the tensor and use SUM")
    return _OPS[name]


def _flat(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(-1)


def _then(operation: Operation, use: Callable[[Any], object]) -> Operation:
    return Operation(operation.handle, lambda outputs: use(operation.finish(outputs)))


def _fill(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources):
        if (target.numel(), target.dtype) != (source.numel(), source.dtype):
            raise RuntimeError(
                f"an output has {target.numel()} elements of {target.dtype}, but "
                f"{source.numel()} of {source.dtype} came for it"
            )
        TENSORS.assign(target, source.reshape(target.shape))
