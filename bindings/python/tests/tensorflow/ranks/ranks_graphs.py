"""Ranks match their calls whatever order a graph runs them in, with one inter-op thread."""

import random
import time

import pytest
import tensorflow as tf
from modes import RANK, RANKS, SIZE, graph_modes, session

import halay.numpy
import halay.tensorflow as hvd


def test_there_is_one_thread():
    """Otherwise the tests below would prove little: two plain py_functions never overlap."""
    inside = []

    def visit():
        inside.append(None)
        time.sleep(0.05)
        count = len(inside)
        inside.pop()
        return count

    with session() as opened:
        assert opened.run([tf.py_function(visit, [], tf.int32) for _ in range(2)]) == [1, 1]


@graph_modes
def test_named_calls_may_be_written_in_any_order(run):
    def calls():
        numbers = random.Random(RANK).sample(range(12), 12)
        return {n: hvd.allreduce(n, op=hvd.Sum, name=f"call {n}") for n in numbers}

    assert run(calls) == {number: number * SIZE for number in range(12)}


def test_unnamed_calls_may_run_in_any_order():
    """Each rank starts with another call, and holds the rest back until a call has begun."""
    with session() as opened:
        inputs = [tf.constant(0)]
        for _ in range(5):
            inputs.append(tf.numpy_function(lambda x: x, [inputs[-1]], tf.int32))
        order = random.Random(RANK).sample(range(6), 6)
        sums = [hvd.allreduce(inputs[order[n]] + n, op=hvd.Sum) for n in range(6)]
        for _ in range(10):
            assert opened.run(sums) == [number * SIZE for number in range(6)]


def test_a_session_runs_only_the_calls_that_are_fetched():
    with session() as opened:
        unfed = hvd.allreduce(tf.compat.v1.placeholder(tf.float32))
        assert opened.run(hvd.allreduce(2.0)) == 2
        assert unfed.op.graph is opened.graph


def test_the_backward_pass_of_a_function_may_run_in_any_order():
    @tf.function
    def forward(xs):
        numbers = random.Random(RANK).sample(range(6), 6)
        return tf.add_n([n * hvd.allreduce(xs[n], op=hvd.Sum, name=str(n)) for n in numbers])

    xs = [tf.Variable(1.0) for _ in range(6)]
    with tf.GradientTape() as tape:
        total = forward(xs)
    assert [int(each) for each in tape.gradient(total, xs)] == [n * SIZE for n in range(6)]


def test_one_rank_may_trace_again():
    mean = tf.function(lambda x: hvd.allreduce(tf.reduce_max(x)))
    for length in range(1, 4):
        assert mean(tf.ones([length if RANK == 0 else 1])) == 1
    assert mean.experimental_get_tracing_count() == (3 if RANK == 0 else 1)


@graph_modes
def test_a_name_may_be_used_twice(run):
    def calls():
        return [hvd.grouped_allreduce(xs, name="twice") for xs in ([1.0, 2], [3.0, 4])]

    assert run(calls) == [[1, 2], [3, 4]]


@pytest.mark.parametrize(("ignore", "name"), [(False, "outer/x"), (True, "x")])
def test_a_name_is_within_its_scope_unless_that_is_ignored(ignore, name):
    @tf.function
    def scoped():
        with tf.name_scope("outer"):
            return hvd.allreduce(1.0, op=hvd.Sum, name="x", ignore_name_scope=ignore)

    total = scoped() if RANK else halay.numpy.allreduce(tf.ones([]), op=hvd.Sum, name=name)
    assert total == SIZE


@graph_modes
def test_calls_in_a_set_do_not_shift_the_names_of_others(run, ends):
    def calls():
        some = [hvd.allreduce(1.0, process_set=ends)] if ends.included() else []
        return [hvd.allreduce(2.0), *some]

    assert run(calls)[0] == 2


@graph_modes
@pytest.mark.parametrize("name", [None, "in a loop"])
def test_iterations_of_a_loop_do_not_overtake_each_other(run, name):
    """Nothing but the loop orders them: none needs the result of the one before."""

    def body(i, sums):
        return i + 1, sums.write(i, hvd.allreduce(i, op=hvd.Sum, name=name))

    def loop():
        start = (0, tf.TensorArray(tf.int32, 20))
        return tf.while_loop(lambda i, _: i < 20, body, start, parallel_iterations=20)[1].stack()

    assert list(run(loop)) == [i * SIZE for i in range(20)]


def test_a_branch_within_a_loop_of_a_session_is_refused():
    def body(i):
        return [tf.cond(i > 0, lambda: hvd.allreduce(i), lambda: i) + 1]

    with session(), pytest.raises(NotImplementedError, match="put the whole loop in a tf"):
        tf.while_loop(lambda i: i < 3, body, [0])


def test_a_function_may_be_called_twice_by_another():
    inner = tf.function(lambda x: hvd.allreduce(x, op=hvd.Sum, name="inner"))
    outer = tf.function(lambda: [inner(tf.constant(x)) for x in range(8)])
    for _ in range(5):
        assert [int(each) for each in outer()] == [x * SIZE for x in range(8)]


def test_a_call_in_a_branch():
    @tf.function
    def sometimes(flag):
        return hvd.allreduce(RANK, op=hvd.Sum) if flag else tf.constant(-1)

    assert [sometimes(tf.constant(flag)) for flag in (True, False)] == [sum(RANKS), -1]


def test_a_tf1_loop_must_run_one_iteration_at_a_time():
    def count(**how):
        return tf.while_loop(lambda i: i < 3, lambda i: [hvd.allreduce(i) + 1], [0], **how)

    tf.compat.v1.disable_control_flow_v2()
    try:
        with session() as opened:
            assert opened.run(count(parallel_iterations=1)) == [3]
            with pytest.raises(NotImplementedError, match="parallel_iterations=1"):
                count()
    finally:
        tf.compat.v1.enable_control_flow_v2()


@pytest.mark.parametrize(
    ("call", "name"),
    [(lambda: hvd.allreduce(1.0), "allreduce"), (hvd.join, "join"), (hvd.size_op, "size_op")],
)
def test_xla_is_refused_by_name(call, name):
    with pytest.raises(NotImplementedError, match=f"XLA cannot compile Halay's {name}; set jit_"):
        tf.function(call, jit_compile=True)()


def test_a_compiled_function_may_stand_beside_a_call():
    double = tf.function(lambda x: 2 * x, jit_compile=True)
    assert tf.function(lambda x: hvd.allreduce(double(x)))(tf.constant(1.0)) == 2
