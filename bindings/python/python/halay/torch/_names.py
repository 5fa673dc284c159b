"""The names under which parameters travel."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from halay._process_sets import ProcessSet


class WireNames:
    """A parameter keeps the name that its first optimizer gave it.

    Two models may both have a "0.weight" in flight, so the second gets "0.weight (2)".
    """

    def __init__(self) -> None:
        self.of: Any = WeakIdKeyDictionary()
        self.uses: Counter[str] = Counter()

    def give(self, parameter: Tensor, name: str) -> None:
        if parameter not in self.of:
            self.uses[name] += 1
            self.of[parameter] = name if self.uses[name] == 1 else f"{name} ({self.uses[name]})"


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
