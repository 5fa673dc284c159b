"""Runs a collective, at once or as part of a graph.

A plain `py_function` would hold one of the graph's threads while it waits. With few threads, two
ranks could then wait for each other in different calls. So it goes inside a dataset of one element.
TensorFlow fetches that on a thread of the operation's own, and the graph runs on meanwhile, as it
does around a compiled asynchronous kernel.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import tensorflow as tf

from halay.exceptions import HalayError
from halay.tensorflow._contents import contents_of
from halay.tensorflow._names import Call
from halay.tensorflow._order import prerequisites, set_order
from halay.tensorflow._tensors import HOST

Function = TypeVar("Function", bound=Callable[..., Any])
Kernel = Callable[[Sequence[tf.Tensor]], Sequence[tf.Tensor]]
"""Takes eager tensors, and waits for the results."""

# TensorFlow keeps only the text of an exception in a graph.
_failures: deque[HalayError] = deque(maxlen=16)


def as_written(function: Function) -> Function:
    """Keeps AutoGraph from rewriting a function and all that it calls, which takes seconds."""
    return cast(Function, tf.autograph.experimental.do_not_convert(function))


def perform(
    call: Call, kernel: Kernel, inputs: Sequence[tf.Tensor], outputs: Sequence[tf.TensorSpec]
) -> list[tf.Tensor]:
    """Adds a kernel to the graph. `outputs` says what it returns."""
    check_not_compiled(call.operation)
    types = [spec.dtype for spec in outputs]
    function = _traced(kernel, inputs, types)
    contents_of(tf.compat.v1.get_default_graph()).functions.append(function)
    structure = {"output_types": types, "output_shapes": [tf.TensorShape(None)] * len(types)}
    with tf.name_scope(f"halay_{call.operation}"), tf.device(HOST):
        with tf.control_dependencies(prerequisites(call)):
            shapes = [tf.TensorShape(None)] * len(inputs)
            source = tf.raw_ops.TensorDataset(components=inputs, output_shapes=shapes)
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
    set_order(call, [source.op, mapped.op, results[0].op])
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
