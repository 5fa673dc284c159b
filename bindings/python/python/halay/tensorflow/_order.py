"""When a graph may run a call.

Named calls run as soon as their inputs are ready. The one order that matters is among the
iterations of a loop, whose calls share a name.
"""

from __future__ import annotations

import tensorflow as tf

from halay.tensorflow._contents import contents_of
from halay.tensorflow._names import Call


def prerequisites() -> list[tf.Operation]:
    """A join comes after the calls before it in a `tf.function`."""
    return contents_of(tf.compat.v1.get_default_graph()).unordered


def set_order(call: Call, operation: tf.Operation) -> None:
    graph = operation.graph
    _check_loops(graph, call.operation)
    contents = contents_of(graph)
    contents.has_join |= call.operation == "join"
    if _is_loose_loop(graph):
        graph.control_outputs.append(operation)
    elif _keeps_program_order(graph) and not (call.is_ordered or contents.has_join):
        graph.experimental_acd_manager.run_independently(operation)
        contents.unordered.append(operation)


def _keeps_program_order(graph: tf.Graph) -> bool:
    return getattr(graph, "experimental_acd_manager", None) is not None


def _is_loose_loop(graph: tf.Graph) -> bool:
    """The body of a loop in a TF1 graph, whose next iteration waits only for control outputs."""
    return type(graph).__name__ == "WhileBodyFuncGraph" and not _keeps_program_order(graph)


def _check_loops(graph: tf.Graph, operation: str) -> None:
    danger = f"ranks could match the {operation} of one iteration with that of another"
    context = graph._get_control_flow_context()
    while context is not None:
        if getattr(context, "parallel_iterations", 1) > 1:
            raise NotImplementedError(f"{danger}; give this TF1 while_loop parallel_iterations=1")
        context = context.outer_context
    while graph.building_function:
        graph = graph.outer_graph
        if _is_loose_loop(graph):
            raise NotImplementedError(
                f"{danger}; call it straight from this TF1 loop's body, or put the whole loop in a "
                "tf.function"
            )
