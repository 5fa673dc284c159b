"""The options that TensorFlow's tape and optimizers share with those of Keras on any back end."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

from halay._basics import Average
from halay._compression import Compressor, with_feedback
from halay._process_sets import ProcessSet


class GradientExchange(ABC):
    """Combines a step's gradients. A subclass knows its framework's tensors."""

    def __init__(
        self,
        compression: Compressor,
        sparse_as_dense: bool,
        op: int,
        predivide_factor: float,
        process_set: ProcessSet,
        scale_local_gradients: bool,
    ) -> None:
        if predivide_factor != 1.0 and op != Average:
            raise ValueError("gradient_predivide_factor splits an average; give op=Average")
        if not predivide_factor > 0:
            raise ValueError(f"gradient_predivide_factor is {predivide_factor}; give one above 0")
        self.compression, self.sparse_as_dense = compression, sparse_as_dense
        self.op, self.scales = op, (1 / predivide_factor, predivide_factor)
        self.process_set, self._scales_local = process_set, scale_local_gradients
        self._local: dict[int, object] = {}

    def keep_local(self, variable: Any) -> None:
        """Has this variable's gradient stay on its rank."""
        key = self.identity(variable)
        self._local[id(key)] = key

    def is_local(self, variable: Any) -> bool:
        return bool(self._local) and id(self.identity(variable)) in self._local

    def __call__(self, gradients: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        results = list(gradients)
        if self.process_set.included() is False:
            return results
        places = range(len(results))
        shared = [place for place in places if not self.is_local(variables[place])]
        compression = with_feedback(
            self.compression, (self.identity(variables[place]) for place in shared)
        )
        combined = self.combine([results[place] for place in shared], compression)
        for place, result in zip(shared, combined):
            results[place] = result
        if self._scales_local:
            for place in sorted(set(places).difference(shared)):
                if results[place] is not None:
                    results[place] = self.divide_by_size(results[place])
        return results

    @abstractmethod
    def identity(self, variable: Any) -> object:
        """One object for all the wrappers of a variable."""

    @abstractmethod
    def combine(self, gradients: Sequence[Any], compression: Compressor) -> list[Any]:
        """A gradient of None stays so, and must be None on all ranks."""

    @abstractmethod
    def divide_by_size(self, gradient: Any) -> Any: ...


def check_groups(num_groups: int, groups: object) -> None:
    """Halay fuses what is ready by itself, so these have no other effect."""
    if num_groups != 0:
        warnings.warn("num_groups is deprecated; leave it out", DeprecationWarning, stacklevel=3)
    if not (groups is None or isinstance(groups, list) or (isinstance(groups, int) and groups > 0)):
        raise ValueError(f"groups is {groups!r}; give a count above 0, or lists of variables")


def check_passes(backward_passes_per_step: int) -> None:
    if not isinstance(backward_passes_per_step, int) or backward_passes_per_step < 1:
        raise ValueError(
            f"backward_passes_per_step is {backward_passes_per_step!r}; give a count of 1 or more"
        )


def weights_of(local_layers: Any) -> list[Any]:
    """The trainable weights of no layer, of one, or of several."""
    if local_layers is None:
        return []
    layers = list(local_layers) if isinstance(local_layers, Iterable) else [local_layers]
    if not all(hasattr(layer, "trainable_weights") for layer in layers):
        raise ValueError(f"local_layers is {local_layers!r}; give a Keras layer, or a list of them")
    return [weight for layer in layers for weight in layer.trainable_weights]
