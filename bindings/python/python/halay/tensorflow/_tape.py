"""A gradient tape whose gradients are those of all ranks."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from halay._basics import Average
from halay._compression import Compressor, NoneCompressor
from halay._gradients import check_groups, weights_of
from halay._process_sets import ProcessSet, global_process_set
from halay.tensorflow._gradients import Gradients
from halay.tensorflow._graphs import as_written


class DistributedGradientTape:
    """Wraps a tape, before or after it records, so that `gradient` averages over the ranks.

    In a graph, each dense gradient is sent as soon as the backward pass has made it, and Halay
    fuses those that are ready together. The sparse ones follow as one call. A gradient that is None
    on some ranks only fails as a mismatch.

    - `compression` is a member of `Compression`, and `op` says how gradients are combined.
    - `sparse_as_dense` reduces `IndexedSlices` as dense tensors. Otherwise they are gathered.
    - `gradient_predivide_factor` divides the gradients before an average's sum, and multiplies the
      result.
    - `process_set` holds the ranks that share gradients. Other ranks keep their own.
    - `scale_local_gradients` divides the gradients that `register_local_source` keeps on their rank
      by the number of ranks.
    - `groups` and `num_groups` are checked, and have no effect.
    """

    @as_written
    def __init__(
        self,
        gradtape: tf.GradientTape,
        device_dense: str = "",
        device_sparse: str = "",
        compression: Compressor = NoneCompressor,
        sparse_as_dense: bool = False,
        op: int = Average,
        gradient_predivide_factor: float = 1.0,
        num_groups: int = 0,
        groups: int | list[list[Any]] | None = None,
        process_set: ProcessSet = global_process_set,
        scale_local_gradients: bool = True,
    ) -> None:
        check_groups(num_groups, groups)
        self._wrapped = gradtape
        self._exchange = Gradients(
            compression,
            sparse_as_dense,
            op,
            gradient_predivide_factor,
            process_set,
            scale_local_gradients,
        )

    def __enter__(self) -> DistributedGradientTape:
        self._wrapped.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._wrapped.__exit__(*exception)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wrapped, name)

    @as_written
    def register_local_source(self, source: Any) -> None:
        """Keeps a variable's gradient on its rank, so that it is not combined with the others'."""
        self._exchange.keep_local(source)

    @as_written
    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
        unconnected_gradients: Any = "none",
    ) -> Any:
        """Returns the gradients combined over the ranks, in the structure of `sources`."""
        gradients = self._wrapped.gradient(target, sources, output_gradients, unconnected_gradients)
        combined = self._exchange(tf.nest.flatten(gradients), tf.nest.flatten(sources))
        return tf.nest.pack_sequence_as(gradients, combined)

    @as_written
    def get_local_and_global_gradients(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
    ) -> tuple[list[tuple[Any, Any]], list[tuple[Any, Any]]]:
        """Returns two lists of (source, gradient) pairs: the local sources', and the rest."""
        gradients = self.gradient(target, sources, output_gradients)
        pairs = list(zip(tf.nest.flatten(sources), tf.nest.flatten(gradients)))
        local = [pair for pair in pairs if self._exchange.is_local(pair[0])]
        return local, [pair for pair in pairs if not self._exchange.is_local(pair[0])]


@as_written
def PartialDistributedGradientTape(
    gradtape: tf.GradientTape,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = NoneCompressor,
    sparse_as_dense: bool = False,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | list[list[Any]] | None = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> DistributedGradientTape:
    """Returns a `DistributedGradientTape` that keeps the gradients of `local_layers` local."""
    tape = DistributedGradientTape(
        gradtape,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        op=op,
        gradient_predivide_factor=gradient_predivide_factor,
        num_groups=num_groups,
        groups=groups,
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
    )
    for weight in weights_of(local_layers):
        tape.register_local_source(weight)
    return tape
