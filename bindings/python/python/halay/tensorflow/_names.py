"""The names by which ranks match the calls in their graphs.

A name is fixed when its graph is built, so the order in which operations run does not matter. It
depends on that graph alone, so one rank may trace a function more often than another.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

import tensorflow as tf

from halay._process_sets import ProcessSet
from halay.tensorflow._contents import contents_of


@dataclass(frozen=True)
class Call:
    """One collective in a program."""

    operation: str
    name: str | None
    process_set: ProcessSet
    is_ordered: bool = False
    """Whether a `tf.function` keeps it in program order, as eager execution would."""

    def backward(self, operation: str) -> Call:
        """The call that computes this one's gradient."""
        if self.name is None:
            return Call(operation, None, self.process_set)
        name = f"{self.name}.{self.operation}.gradient"
        if not tf.executing_eagerly():
            name += _repeat(operation, name, self.process_set)
        return Call(operation, name, self.process_set)


def new_call(
    operation: str, name: str | None, process_set: ProcessSet, ignore_name_scope: bool = False
) -> Call:
    if tf.executing_eagerly():
        return Call(operation, name, process_set)
    if name is None:
        graph = tf.compat.v1.get_default_graph()
        while getattr(graph, "is_control_flow_graph", False):
            graph = graph.outer_graph
        # The names that TensorFlow gives to functions have serial numbers in them.
        function = re.sub(r"_\d+", "", getattr(graph, "name", "graph"))
        number = _count(graph, operation, None, process_set)
        return Call(operation, f"{function}.{number}", process_set, is_ordered=True)
    scope = tf.get_current_name_scope()
    scoped = f"{scope}/{name}" if scope else name
    repeat = _repeat(operation, scoped, process_set)
    return Call(operation, (name if ignore_name_scope else scoped) + repeat, process_set)


def _repeat(operation: str, name: str, process_set: ProcessSet) -> str:
    """What sets a name apart from its earlier uses in this graph."""
    number = _count(tf.compat.v1.get_default_graph(), operation, name, process_set)
    # The extension has # for the types within one call.
    return f"~{number}" if number else ""


def _count(graph: tf.Graph, *key: object) -> int:
    counts = contents_of(graph).uses_of_names
    counts[key] += 1
    return counts[key] - 1
