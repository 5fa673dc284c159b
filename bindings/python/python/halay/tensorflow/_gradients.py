"""A step's gradients, as one call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from halay._compression import Compressor, NoneCompressor
from halay._gradients import GradientExchange
from halay.tensorflow._collectives import UNSCALED, size_of
from halay.tensorflow._names import new_call
from halay.tensorflow._reductions import combine, divided


class Gradients(GradientExchange):
    def identity(self, variable: Any) -> object:
        return getattr(variable, "handle", variable)

    def combine(self, gradients: Sequence[Any], compression: Compressor) -> list[Any]:
        if self.sparse_as_dense:
            gradients = [None if each is None else tf.convert_to_tensor(each) for each in gradients]
        # An empty tensor holds the place of every other kind, so that ranks which differ in the
        # kinds of their gradients get an error, and never add up those of different variables.
        nothing = tf.zeros([0])
        dense = [each if _is_dense(each) else nothing for each in gradients]
        results = self._combine(dense, self.scales, compression)
        sparse = [each for each in gradients if isinstance(each, tf.IndexedSlices)]
        gathered = iter(self._combine(sparse, UNSCALED, NoneCompressor) if sparse else ())
        return [
            result if _is_dense(gradient) else None if gradient is None else next(gathered)
            for gradient, result in zip(gradients, results)
        ]

    def divide_by_size(self, gradient: Any) -> Any:
        return divided(gradient, size_of(self.process_set))

    def _combine(
        self, values: Sequence[Any], scales: tuple[float, float], compression: Compressor
    ) -> list[Any]:
        call = new_call("allreduce", None, self.process_set)
        return combine(call, values, self.op, scales, compression)


def _is_dense(gradient: Any) -> bool:
    return gradient is not None and not isinstance(gradient, tf.IndexedSlices)
