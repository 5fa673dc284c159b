"""Horovod's signatures for allreduce and reduce-scatter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Generic

from halay._arguments import choose_op
from halay._basics import Average
from halay._compression import Compressor, NoneCompressor, codec_of, own_codec
from halay._eager import Framework, T, issue
from halay._process_sets import ProcessSet, global_process_set


class Reductions(Generic[T]):
    """A framework's module exports these methods as its functions."""

    def __init__(self, framework: Framework[T]) -> None:
        self._allreduce, self._reducescatter = framework.allreduce, framework.reducescatter

    def allreduce(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        compression: Compressor = NoneCompressor,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """Returns the combination of all members' tensors: by default, their average."""
        compression, codec = codec_of(compression)
        tensor, context = compression.compress(tensor)
        op, scales = choose_op(op, average), (prescale_factor, postscale_factor)
        operation = self._allreduce(
            [tensor], name, op, scales, process_set, in_place=False, codec=codec
        )
        result: T = compression.decompress(operation.wait()[0], context)
        return result

    def allreduce_(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """An `allreduce` in place."""
        op, scales = choose_op(op, average), (prescale_factor, postscale_factor)
        operation = self._allreduce([tensor], name, op, scales, process_set, in_place=True)
        operation.wait()
        return tensor

    def allreduce_async(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
        compression: Compressor = NoneCompressor,
    ) -> int:
        """Starts an `allreduce`, and returns a handle for `synchronize`."""
        op, scales = choose_op(op, average), (prescale_factor, postscale_factor)
        operation = self._allreduce(
            [tensor], name, op, scales, process_set, in_place=False, codec=own_codec(compression)
        )
        return issue(operation.only())

    def allreduce_async_(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
        compression: Compressor = NoneCompressor,
    ) -> int:
        """Starts an `allreduce` in place."""
        op, scales = choose_op(op, average), (prescale_factor, postscale_factor)
        operation = self._allreduce(
            [tensor], name, op, scales, process_set, in_place=True, codec=own_codec(compression)
        )
        return issue(operation.only())

    def grouped_allreduce(
        self,
        tensors: Sequence[T],
        average: bool | None = None,
        name: str | None = None,
        compression: Compressor = NoneCompressor,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> list[T]:
        """An `allreduce` of each tensor, as one call."""
        compression, codec = codec_of(compression)
        packed = [compression.compress(tensor) for tensor in tensors]
        tensors, contexts = [pair[0] for pair in packed], [pair[1] for pair in packed]
        op, scales = choose_op(op, average), (prescale_factor, postscale_factor)
        operation = self._allreduce(
            tensors, name, op, scales, process_set, in_place=False, codec=codec
        )
        return list(map(compression.decompress, operation.wait(), contexts))

    def grouped_allreduce_(
        self,
        tensors: Sequence[T],
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> list[T]:
        """A `grouped_allreduce` in place."""
        op, scales = choose_op(op, average), (prescale_factor, postscale_factor)
        operation = self._allreduce(tensors, name, op, scales, process_set, in_place=True)
        return list(operation.wait())

    def grouped_allreduce_async(
        self,
        tensors: Sequence[T],
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
        compression: Compressor = NoneCompressor,
    ) -> int:
        """Starts a `grouped_allreduce`."""
        op, scales = choose_op(op, average), (prescale_factor, postscale_factor)
        operation = self._allreduce(
            tensors, name, op, scales, process_set, in_place=False, codec=own_codec(compression)
        )
        return issue(operation)

    def grouped_allreduce_async_(
        self,
        tensors: Sequence[T],
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
        compression: Compressor = NoneCompressor,
    ) -> int:
        """Starts a `grouped_allreduce` in place."""
        op, scales = choose_op(op, average), (prescale_factor, postscale_factor)
        operation = self._allreduce(
            tensors, name, op, scales, process_set, in_place=True, codec=own_codec(compression)
        )
        return issue(operation)

    def reducescatter(
        self,
        tensor: T,
        name: str | None = None,
        compression: Compressor = NoneCompressor,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> T:
        """Returns this member's share of the combined rows. The first members get any extra one."""
        compression, codec = codec_of(compression)
        tensor, context = compression.compress(tensor)
        scales = (prescale_factor, postscale_factor)
        operation = self._reducescatter([tensor], name, op, scales, process_set, codec=codec)
        result: T = compression.decompress(operation.wait()[0], context)
        return result

    def reducescatter_async(
        self,
        tensor: T,
        name: str | None = None,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> int:
        """Starts a `reducescatter`."""
        scales = (prescale_factor, postscale_factor)
        operation = self._reducescatter([tensor], name, op, scales, process_set)
        return issue(operation.only())

    def grouped_reducescatter(
        self,
        tensors: Sequence[T],
        name: str | None = None,
        compression: Compressor = NoneCompressor,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> list[T]:
        """A `reducescatter` of each tensor, as one call."""
        compression, codec = codec_of(compression)
        packed = [compression.compress(tensor) for tensor in tensors]
        tensors, contexts = [pair[0] for pair in packed], [pair[1] for pair in packed]
        scales = (prescale_factor, postscale_factor)
        operation = self._reducescatter(tensors, name, op, scales, process_set, codec=codec)
        return list(map(compression.decompress, operation.wait(), contexts))

    def grouped_reducescatter_async(
        self,
        tensors: Sequence[T],
        name: str | None = None,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> int:
        """Starts a `grouped_reducescatter`."""
        scales = (prescale_factor, postscale_factor)
        operation = self._reducescatter(tensors, name, op, scales, process_set)
        return issue(operation)
