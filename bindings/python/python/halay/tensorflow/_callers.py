"""Who runs a graph: which thread, and from which place in an outer graph.

A graph's names are fixed, so two runs of it share them. Each call therefore has a *caller* among
its inputs, a vector that is filled in for each run. Its first number sets apart the uses of one
name within a run. The rest describe the thread, which the ranks compare before the call.
"""

from __future__ import annotations

import functools
import re
from collections import Counter
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.saved_model.save_context import in_save_context

from halay._threads import describe_thread
from halay.tensorflow._contents import contents_of
from halay.tensorflow._tensors import HOST

_SPEC = tf.TensorSpec([3], tf.int64)
_Session = tf.compat.v1.Session.__base__
_own_session_run = _Session._call_tf_sessionrun


def function_graph() -> tf.Graph:
    """The graph being built, or the one around it if that is a branch or a loop's body."""
    graph = tf.compat.v1.get_default_graph()
    while _is_control_flow(graph):
        graph = graph.outer_graph
    return graph


def new_caller(uses: Counter[object]) -> tf.Tensor:
    """The caller for a call, or for a function, that uses each of these names so many times."""
    graph = function_graph()
    if re.match(r"Dataset_(map|interleave)", getattr(graph, "name", "")):
        raise NotImplementedError(
            "tf.data runs this function on threads of its own, so ranks could match the calls for "
            "different elements; make the call in the step that takes the element"
        )
    contents, first = contents_of(graph), _reserve(uses)
    if contents.caller is None:
        contents.caller = _input_of(graph)
    with tf.device(HOST):
        return contents.caller + tf.constant([first, 0, 0], tf.int64)


def with_thread_of(forward: tf.Tensor | None, caller: tf.Tensor) -> tf.Tensor:
    """A gradient's graph may know its thread only from the forward call."""
    # A SavedModel traces each gradient on its own.
    if forward is None or in_save_context():
        return caller
    with tf.device(HOST):
        return tf.maximum(caller, forward * tf.constant([0, 1, 1], tf.int64))


def _input_of(graph: tf.Graph) -> tf.Tensor:
    main_thread = np.zeros(3, np.int64)
    if not graph.building_function:
        _Session._call_tf_sessionrun = _run_session
        with tf.init_scope(), tf.device(HOST):
            return tf.compat.v1.placeholder_with_default(main_thread, [3], "halay_caller")
    if getattr(graph, "experimental_acd_manager", None) is None:
        # The gradient of a function under a tape takes no input at call time.
        return main_thread
    uses = contents_of(graph).uses_of_names

    def caller() -> tf.Tensor:
        if in_save_context():
            return _constant(0, False)
        return _constant(*describe_thread()) if tf.executing_eagerly() else new_caller(uses)

    # Left alone, TensorFlow would pass `caller` on to the outermost function, and refuse TF1.
    placeholder = graph.capture_call_time_value(caller, _SPEC, key=caller)
    caller.output_spec = _SPEC  # type: ignore[attr-defined]
    graph._function_captures.add_or_replace(caller, caller, placeholder, _SPEC, is_by_ref=True)
    return placeholder


@functools.lru_cache
def _constant(thread: int, is_shared: bool) -> tf.Tensor:
    """A SavedModel needs the same tensor each time that it asks."""
    with tf.init_scope(), tf.device(HOST):
        return tf.constant([0, thread, is_shared], tf.int64)


@functools.wraps(_own_session_run)
def _run_session(session: Any, options: Any, feeds: dict[Any, Any], *rest: Any) -> Any:
    """A session has no hook for a feed of Halay's own."""
    caller = contents_of(session.graph).caller
    if caller is not None and any(thread := describe_thread()):
        session._extend_graph()
        feeds = {**feeds, caller._as_tf_output(): np.array([0, *thread], np.int64)}
    return _own_session_run(session, options, feeds, *rest)


def _reserve(uses: Counter[object]) -> int:
    """The first number from which all these names are free in the graph being built."""
    graph = tf.compat.v1.get_default_graph()
    first = max(_uses_in(graph)[name] for name in uses)
    while True:
        taken = _uses_in(graph)
        for name, count in uses.items():
            taken[name] = max(taken[name], first + count)
        if not _is_control_flow(graph):
            return first
        graph = graph.outer_graph


def _uses_in(graph: tf.Graph) -> Counter[object]:
    """The branches of a `cond` start from the same numbers, as ranks may take different ones."""
    contents = contents_of(graph)
    if _is_control_flow(graph) and not contents.uses_of_names:
        start = _uses_in(graph.outer_graph).copy()
        if match := re.match(r"(.*)(true|false|branch\d+)_\d", graph.name):
            starts, (cond, branch) = contents_of(graph.outer_graph).starts, match.groups()
            if cond not in starts or starts[cond][0] == branch:
                starts[cond] = branch, start
            start = starts[cond][1]
        # The entry for None marks this graph as started.
        contents.uses_of_names.update({**start, None: 1})
    return contents.uses_of_names


def _is_control_flow(graph: tf.Graph) -> bool:
    return bool(getattr(graph, "is_control_flow_graph", False))
