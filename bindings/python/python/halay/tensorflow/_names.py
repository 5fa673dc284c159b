"""The names by which ranks match the calls in their graphs.

A name is fixed when its graph is built, so the order in which operations run does not matter. It
depends on that graph alone, so one rank may trace a function more often than another.
"""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import tensorflow as tf

from halay._process_sets import ProcessSet
from halay.tensorflow._callers import function_graph, new_caller, with_thread_of
from halay.tensorflow._contents import contents_of

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Call:
    """One collective in a program."""

    operation: str
    name: str | None
    process_set: ProcessSet
    is_ordered: bool = False
    """Whether a `tf.function` keeps it in program order, as eager execution would."""
    caller: tf.Tensor | None = None
    """In a graph, who runs it."""
    refusals: int = 0
    """If its name is a number, how many calls its graph had refused by then."""

    def backward(self, operation: str) -> Call:
        """The call that computes this one's gradient."""
        if self.name is None:
            return Call(operation, None, self.process_set)
        name = f"{self.name}.{self.operation}.gradient"
        if tf.executing_eagerly():
            return Call(operation, name, self.process_set)
        caller = with_thread_of(self.caller, _caller(operation, name, self.process_set))
        return Call(operation, name, self.process_set, caller=caller)


def new_call(
    operation: str, name: str | None, process_set: ProcessSet, ignore_name_scope: bool = False
) -> Call:
    if tf.executing_eagerly():
        return Call(operation, name, process_set)
    is_ordered, refusals = name is None, 0
    if name is None:
        graph = function_graph()
        contents = contents_of(graph)
        # The names that TensorFlow gives to functions have serial numbers in them.
        function = re.sub(r"_\d+", "", getattr(graph, "name", "graph"))
        name = f"{function}.{contents.unnamed_calls[operation, process_set]}"
        contents.unnamed_calls[operation, process_set] += 1
        refusals = contents.refusals
    elif not ignore_name_scope and (scope := tf.get_current_name_scope()):
        name = f"{scope}/{name}"
    caller = _caller(operation, name, process_set)
    return Call(operation, name, process_set, is_ordered, caller, refusals)


def noting_refusals(collective: Function) -> Function:
    """A program that goes on after a refusal may number its calls unlike the other ranks."""

    @functools.wraps(collective)
    def noting(*args: Any, **kwargs: Any) -> Any:
        try:
            return collective(*args, **kwargs)
        except Exception:
            if not tf.executing_eagerly():
                contents_of(function_graph()).refusals += 1
            raise

    return cast(Function, noting)


def _caller(operation: str, name: str, process_set: ProcessSet) -> tf.Tensor:
    return new_caller(Counter([(operation, name, process_set)]))
