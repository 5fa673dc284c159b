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
        """Returns the element-wise combination of all members' tensors: by default, their average.

        - `op` is `Average`, `Sum`, `Min`, `Max`, `Product` or `Adasum`, or for integers and bools
          `BitAnd`, `BitOr` or `BitXor`. `average` is an older way to choose `Average` or `Sum`.
        - `name` is what ranks match the call by. Calls with no name match by their order.
        - `compression` is a member of `Compression`.
        - Each input is multiplied by `prescale_factor`, and the result by `postscale_factor`. For
          floats of up to 32 bits the factors are first rounded to float32, as frameworks do.
        - `process_set` holds the members, which are the ranks that take part.
        """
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
        """Does an `allreduce` in place, and returns `tensor`."""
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
        """Starts an `allreduce` in place, and returns a handle for `synchronize`."""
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
        """Does an `allreduce` of each tensor in one call, and returns a list of the results.

        The tensors of a grouped call may differ in type. The job fails if ranks give different
        numbers of types under one name.
        """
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
        """Does a `grouped_allreduce` in place, and returns the tensors."""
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
        """Starts a `grouped_allreduce`, and returns a handle for `synchronize`."""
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
        """Starts a `grouped_allreduce` in place, and returns a handle for `synchronize`."""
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
        """Combines all members' tensors as `allreduce` does, and returns this member's rows.

        The rows are split in rank order. If they do not divide evenly, the first members get one
        more each.
        """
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
        """Starts a `reducescatter`, and returns a handle for `synchronize`."""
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
        """Does a `reducescatter` of each tensor in one call, and returns a list of the results."""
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
        """Starts a `grouped_reducescatter`, and returns a handle for `synchronize`."""
        scales = (prescale_factor, postscale_factor)
        operation = self._reducescatter(tensors, name, op, scales, process_set)
        return issue(operation)
