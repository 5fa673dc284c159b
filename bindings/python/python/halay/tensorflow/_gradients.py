"""A step's gradients. In a graph, each leaves as soon as it is made."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from halay._basics import Sum
from halay._compression import Compressor, NoneCompressor, for_one
from halay._gradients import GradientExchange
from halay._plans import UNSCALED
from halay.tensorflow._layout import size_of
from halay.tensorflow._names import new_call
from halay.tensorflow._reductions import combine, divided


class Gradients(GradientExchange):
    def identity(self, variable: Any) -> object:
        return getattr(variable, "handle", variable)

    def combine(self, gradients: Sequence[Any], compression: Compressor) -> list[Any]:
        if self.sparse_as_dense:
            gradients = [None if each is None else tf.convert_to_tensor(each) for each in gradients]
        results = self._combine_dense(gradients, compression)
        sparse = [each for each in gradients if isinstance(each, tf.IndexedSlices)]
        if sparse:
            call = new_call("allreduce", None, self.process_set)
            sparse = combine(call, sparse, self.op, UNSCALED, NoneCompressor)
        gathered = iter(sparse)
        return [
            result if _is_dense(gradient) else None if gradient is None else next(gathered)
            for gradient, result in zip(gradients, results)
        ]

    def divide_by_size(self, gradient: Any) -> Any:
        return divided(gradient, size_of(self.process_set))

    def _combine_dense(self, gradients: Sequence[Any], compression: Compressor) -> list[Any]:
        call = new_call("allreduce", None, self.process_set)
        # An empty tensor holds the place of every other kind, so that ranks which differ in the
        # kinds of their gradients get an error, and never add up those of different variables.
        nothing = tf.zeros([0])
        dense = [each if _is_dense(each) else nothing for each in gradients]
        if tf.executing_eagerly():
            return combine(call, dense, self.op, self.scales, compression)
        # In a graph, ranks that differ would wait for each other in different calls. So they first
        # compare a digest of the kinds, which needs no gradient.
        kinds = zlib.crc32(bytes(map(_is_dense, gradients)))
        call = replace(call, is_ordered=False)
        layout = tf.zeros([0, len(dense), kinds >> 1])
        (check,) = combine(
            replace(call, name=f"{call.name}: which gradients there are"),
            [layout],
            Sum,
            UNSCALED,
            NoneCompressor,
        )
        results = list(dense)
        for place in (place for place, each in enumerate(gradients) if _is_dense(each)):
            own, how = replace(call, name=f"{call.name}.{place}"), for_one(compression, place)
            with tf.control_dependencies([check]):
                (results[place],) = combine(own, [dense[place]], self.op, self.scales, how)
        return results


def _is_dense(gradient: Any) -> bool:
    return gradient is not None and not isinstance(gradient, tf.IndexedSlices)
