"""What Halay has put in each graph."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

import tensorflow as tf


@dataclass
class Contents:
    uses_of_names: Counter[object] = field(default_factory=Counter)
    """With those in its functions, branches and loops."""
    starts: dict[str, tuple[str, Counter[object]]] = field(default_factory=dict)
    """For each `cond`, its first branch, and the uses of names before that."""
    unnamed_calls: Counter[object] = field(default_factory=Counter)
    refusals: int = 0
    """How many calls were refused while it was built."""
    caller: tf.Tensor | None = None
    unordered: list[tf.Operation] = field(default_factory=list)
    """The calls that do not keep to program order."""
    has_join: bool = False
    accumulators: list[tf.Variable] = field(default_factory=list)
    """The variables in which TF1 optimizers add up backward passes."""


def contents_of(graph: tf.Graph) -> Contents:
    # A graph's collections would be written into every checkpoint.
    if not hasattr(graph, "_halay_contents"):
        graph._halay_contents = Contents()
    contents: Contents = graph._halay_contents
    return contents
