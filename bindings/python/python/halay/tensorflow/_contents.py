"""What Halay has put in each graph."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

import tensorflow as tf


@dataclass
class Contents:
    uses_of_names: Counter[object] = field(default_factory=Counter)
    functions: list[object] = field(default_factory=list)
    """They must live as long as the graph."""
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
