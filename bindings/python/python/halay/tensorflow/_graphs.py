"""Runs a collective, at once or as part of a graph.

A plain `py_function` would hold one of the graph's threads while it waits. With few threads, two
ranks could then wait for each other in different calls. So it goes inside a dataset of one element.
TensorFlow fetches that on a thread of the operation's own, and the graph runs on meanwhile, as it
does around a compiled asynchronous kernel.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import tensorflow as tf

from halay.exceptions import HalayError
from halay.tensorflow._names import Call
from halay.tensorflow._tensors import HOST

Function = TypeVar("Function", bound=Callable[..., Any])
Kernel = Callable[[Sequence[tf.Tensor]], Sequence[tf.Tensor]]
"""Takes eager tensors, and waits for the results."""

# TensorFlow keeps only the text of an exception in a graph.
_failures: deque[HalayError] = deque(maxlen=16)


@dataclass
class _Contents:
    """What Halay has put in one graph."""

    functions: list[object] = field(default_factory=list)  # they must live as long as it does
    unordered: list[tf.Operation] = field(default_factory=list)
    has_join: bool = False


def as_written(function: Function) -> Function:
    """Keeps AutoGraph from rewriting a function and all that it calls, which takes seconds."""
    return cast(Function, tf.autograph.experimental.do_not_convert(function))


def perform(
    call: Call, kernel: Kernel, inputs: Sequence[tf.Tensor], outputs: Sequence[tf.TensorSpec]
) -> list[tf.Tensor]:
    """Adds a kernel to the graph. `outputs` says what it returns."""
    check_not_compiled(call.operation)
    graph = tf.compat.v1.get_default_graph()
    _check_one_iteration_at_a_time(graph, call.operation)
    contents = vars(graph).setdefault("_halay_contents", _Contents())
    types = [spec.dtype for spec in outputs]
    function = _traced(kernel, inputs, types)
    contents.functions.append(function)
    contents.has_join |= call.operation == "join"

    earlier = contents.unordered if call.operation == "join" else []
    with tf.name_scope(f"halay_{call.operation}"), tf.device(HOST):
        with tf.control_dependencies(earlier):
            source = tf.raw_ops.TensorDataset(
                components=inputs, output_shapes=[tf.TensorShape(None)] * len(inputs)
            )
        structure = {"output_types": types, "output_shapes": [tf.TensorShape(None)] * len(types)}
        mapped = tf.raw_ops.MapDataset(
            input_dataset=source,
            other_arguments=[],
            f=function,
            use_inter_op_parallelism=False,
            preserve_cardinality=True,
            **structure,
        )
        results = tf.raw_ops.DatasetToSingleElement(dataset=mapped, **structure)
    for result, spec in zip(results, outputs):
        result.set_shape(spec.shape)

    # A tf.function runs stateful operations in program order, unless it is told otherwise.
    program_order = getattr(graph, "experimental_acd_manager", None)
    if program_order is not None and not (call.is_ordered or contents.has_join):
        for tensor in (source, mapped, results[0]):
            program_order.run_independently(tensor.op)
        contents.unordered.append(results[0].op)
    return list(results)


def read(what: str, value: Callable[[], int], name: str | None = None) -> tf.Tensor:
    """An int32 that a graph looks up each time it runs."""
    if tf.executing_eagerly():
        return tf.constant(value(), tf.int32)
    check_not_compiled(what)
    with tf.device(HOST):
        number = tf.py_function(value, [], tf.int32, name)
    number.set_shape([])
    return number


def check_not_compiled(what: str) -> None:
    if tf.__internal__.get_enclosing_xla_context() is not None:
        raise NotImplementedError(
            f"XLA cannot compile Halay's {what}; set jit_compile=False on this tf.function or in "
            "Keras's compile, or move the computation into a compiled function of its own"
        )


def failure_behind(error: tf.errors.OpError) -> HalayError | None:
    """The exception that made a graph fail with this error, if it was Halay's."""
    recent = reversed(list(_failures))
    return next((failure for failure in recent if str(failure) in error.message), None)


def _traced(kernel: Kernel, inputs: Sequence[tf.Tensor], types: Sequence[tf.DType]) -> object:
    def run(*tensors: tf.Tensor) -> Sequence[tf.Tensor]:
        try:
            return kernel(tensors)
        except HalayError as error:
            _failures.append(error.with_traceback(None))
            raise

    def halay(*tensors: tf.Tensor) -> object:
        return tf.py_function(run, tensors, types)

    specs = [tf.TensorSpec(None, tensor.dtype) for tensor in inputs]
    return tf.function(halay, autograph=False).get_concrete_function(*specs)


def _check_one_iteration_at_a_time(graph: tf.Graph, operation: str) -> None:
    """TF1's loops let iterations overtake each other, and all would have the same name."""
    context = graph._get_control_flow_context()
    while context is not None:
        if getattr(context, "parallel_iterations", 1) > 1:
            raise NotImplementedError(
                f"ranks could match the {operation} of one iteration with that of another; give "
                "this TF1 while_loop parallel_iterations=1"
            )
        context = context.outer_context
