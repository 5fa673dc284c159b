"""Running Halay's two operations, at once or as part of a graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

import tensorflow as tf
from tensorflow.python.eager import context, execute
from tensorflow.python.framework.op_def_library import apply_op

from halay._native import register_with_tensorflow
from halay._plans import write_plan
from halay._process_sets import channel_of
from halay.exceptions import HalayError
from halay.tensorflow._errors import in_both_classes
from halay.tensorflow._names import Call
from halay.tensorflow._order import prerequisites, set_order
from halay.tensorflow._tensors import HOST

COLLECTIVE = "HalayCollective"

Function = TypeVar("Function", bound=Callable[..., Any])
Results = tuple[list[tf.Tensor], tf.Tensor]
"""One for each tensor; and for an allgather or alltoall, each one's rows from each member."""

_VERSION = tuple(map(int, tf.__version__.split(".")[:2]))
if _VERSION < (2, 15):
    raise ImportError(f"Halay needs TensorFlow 2.15, and this is {tf.__version__}; upgrade it")
register_with_tensorflow(
    Path(tf.sysconfig.get_lib(), "libtensorflow_framework.so.2"),
    _VERSION,
    tf.test.is_built_with_cuda(),
)


def as_written(function: Function) -> Function:
    """Keeps AutoGraph from rewriting a function and all that it calls, which takes seconds."""
    return cast(Function, tf.autograph.experimental.do_not_convert(function))


def perform(call: Call, tensors: Sequence[tf.Tensor], splits: Any = None, **how: Any) -> Results:
    """`how` is for `write_plan`."""
    is_eager = tf.executing_eagerly()
    facts = {"has_splits": splits is not None, "refusals": call.refusals, "is_eager": is_eager}
    plan = write_plan(call.operation, call.name, call.process_set, **facts, **how)
    splits = _numbers([]) if splits is None else tf.cast(splits, tf.int64)
    if is_eager:
        inputs, results = _perform_now(call, plan, [splits, *tensors])
    else:
        check_not_compiled(call.operation)
        arguments = {"caller": call.caller, "splits": splits, "inputs": tensors, "plan": plan}
        outputs, counts = apply_op(COLLECTIVE, f"halay_{call.operation}", **arguments)
        inputs, results = list(counts.op.inputs), [*outputs, counts]
        set_order(call, counts.op)
    if execute.must_record_gradient():
        execute.record_gradient(COLLECTIVE, inputs, ("plan", plan), results)
    return results[:-1], results[-1]


def query(question: str, name: str | None = None, call: Call | None = None) -> tf.Tensor:
    """Adds an int32 to the graph, which `_layout.answer` gives each time that it runs."""
    what = question.split()[0]
    check_not_compiled(what)
    with tf.device(HOST), tf.control_dependencies(prerequisites() if call else []):
        number = apply_op("HalayQuery", name or f"halay_{what}", plan=question)
    number.set_shape([])
    if call is not None:
        set_order(call, number.op)
    return number


def check_not_compiled(what: str) -> None:
    if tf.__internal__.get_enclosing_xla_context() is not None:
        raise NotImplementedError(
            f"XLA cannot compile Halay's {what}; set jit_compile=False on this tf.function or in "
            "Keras's compile, or move the computation into a compiled function of its own"
        )


def _perform_now(call: Call, plan: str, inputs: list[tf.Tensor]) -> tuple[list[Any], list[Any]]:
    """Returns all of the operation's inputs, and its outputs."""
    attributes = ("T", [each.dtype.as_datatype_enum for each in inputs[1:]], "plan", plan)
    with channel_of(call.process_set).call(call.operation, call.name) as numbered:
        inputs = [_numbers([0] if isinstance(numbered, str) else numbered), *inputs]
        try:
            return inputs, execute.execute(
                COLLECTIVE, len(inputs) - 1, inputs, attributes, context.context()
            )
        except tf.errors.OpError as error:
            failure = in_both_classes(error)
            # Only a call that was refused leaves its number to the next.
            if not isinstance(failure, HalayError):
                raise failure from None
    raise failure


def _numbers(numbers: Sequence[int]) -> tf.Tensor:
    with tf.device(HOST):
        return tf.constant(list(map(int, numbers)), tf.int64)
