"""The names under which parameters travel."""

from __future__ import annotations

import hashlib
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary

from halay._process_sets import Channel, ProcessSet


class WireNames:
    """A parameter keeps the name that its first optimizer gave it.

    Two models may both have a "0.weight" in flight, so the second gets "0.weight (2)".
    """

    def __init__(self) -> None:
        self.of: Any = WeakIdKeyDictionary()
        self.uses: Counter[str] = Counter()
        # Counts the times that parameters have been renamed.
        self.version = 0
        self._checked_in: Channel | None = None

    def give(self, parameter: Tensor, name: str) -> None:
        if parameter not in self.of:
            self.uses[name] += 1
            self.of[parameter] = name if self.uses[name] == 1 else f"{name} ({self.uses[name]})"
            self._checked_in = None

    def adopt(self, names: Mapping[Tensor, str], in_use: set[str], uses: Counter[str]) -> None:
        """Takes over another rank's `names`. It has given out `uses`, and still has `in_use`."""
        self.version, self.uses, free = self.version + 1, uses, in_use - set(names.values())
        for parameter, name in list(self.of.items()):
            # No two may have one name, now or when `uses` next gives one out.
            kept = name if name in free or name.endswith("]") else f"{name} [{self.version}]"
            self.of[parameter] = names.get(parameter, kept)

    def is_checked(self, process_set: ProcessSet) -> bool:
        return self._checked_in is process_set._channel

    def fingerprints(self, process_set: ProcessSet, is_stepping: bool) -> list[int]:
        """Digests of the weights with their names and without, for the ranks to take the Max of."""
        if not is_stepping or self.is_checked(process_set):
            return [0] * 4
        samples = [(name, _sample(parameter)) for parameter, name in self.of.items()]
        named, unnamed = digest(sorted(samples)), digest(sorted(sample for _, sample in samples))
        return [named, -named, unnamed, -unnamed]

    def check(self, process_set: ProcessSet, greatest: Sequence[int]) -> None:
        """Refuses ranks that hold the same weights under each other's names."""
        named, negated_named, unnamed, negated_unnamed = greatest
        if unnamed == -negated_unnamed and named != -negated_named:
            raise ValueError(
                "the ranks have the same weights under different names, so they would add up the "
                "gradients of different parameters; give DistributedOptimizer named_parameters, "
                "with a prefix for each model, or list the parameters and wrap the models in the "
                "same order on all ranks"
            )
        self._checked_in = process_set._channel


def digest(value: object) -> int:
    """A number from 1 to 2^56 that is the same in every process."""
    return 1 + int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=7).digest(), "big")


def _sample(parameter: Tensor) -> str:
    if is_lazy(parameter) or parameter.is_meta or parameter.is_sparse:
        return ""
    elements = parameter.detach().reshape(-1)
    return repr((list(parameter.shape), elements[:: 1 + len(elements) // 16].tolist()))


_by_process_set: weakref.WeakKeyDictionary[ProcessSet, WireNames] = weakref.WeakKeyDictionary()


def wire_names(process_set: ProcessSet) -> WireNames:
    return _by_process_set.setdefault(process_set, WireNames())


def given_names(named_parameters: Iterable[Any], parameters: list[Tensor]) -> dict[Tensor, str]:
    """Checks the `named_parameters` of an optimizer that has `parameters`."""
    pairs = list(named_parameters)
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise ValueError(
            "named_parameters must hold (name, parameter) tuples, as model.named_parameters() does"
        )
    if repeated := [name for name, uses in Counter(name for name, _ in pairs).items() if uses > 1]:
        raise ValueError(
            f"named_parameters has these names more than once: {repeated}; give each model a "
            "prefix, as in model.named_parameters(prefix='encoder')"
        )
    names = {parameter: name for name, parameter in pairs}
    if unnamed := [list(parameter.shape) for parameter in parameters if parameter not in names]:
        raise ValueError(
            f"named_parameters lacks {len(unnamed)} of the optimizer's parameters, the first of "
            f"shape {unnamed[0]}; name them all"
        )
    return names
