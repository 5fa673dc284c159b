"""Runs of a graph that share their names get their own sums, or an error."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import tensorflow as tf
from modes import BAD_ARGUMENTS, FAILURES, RANK, SIZE, graph_modes, session

import halay.tensorflow as hvd

VALUES = (1.0, 100.0)
SUMS = [value * SIZE for value in VALUES]


def total(x, name=None):
    return hvd.allreduce(x, op=hvd.Sum, name=name)


def outcome(run, value):
    try:
        return float(run(value))
    except FAILURES as error:
        return str(error)


def in_threads(runs, order, *, overlap=False):
    """What each thread got. All are made first, and then started in `order`."""
    results = {}

    def work(number, run):
        results[number] = outcome(run, VALUES[number])

    threads = [threading.Thread(target=work, args=pair) for pair in enumerate(runs)]
    for number in order:
        threads[number].start()
        if not overlap:
            threads[number].join()
    for thread in threads:
        thread.join()
    return [results[number] for number in sorted(results)]


OPPOSITE = (1, 0) if RANK == 1 else (0, 1)


@pytest.fixture(params=["function", "named", "nested", "lambdas", "session", "callable"])
def runs(request):
    """Two ways to sum a value, whose calls have one name."""
    if request.param in ("session", "callable"):
        with session() as opened:
            fed = tf.compat.v1.placeholder_with_default(0.0, [])
            result = total(fed)
            if request.param == "session":
                yield [lambda x: opened.run(result, {fed: x})] * 2
            else:
                yield [opened.make_callable(result, [fed])] * 2
        return
    one = tf.function(total, autograph=False)
    functions = {
        "function": [one] * 2,
        "named": [lambda x: one(x, "named")] * 2,
        "nested": [tf.function(lambda x: tf.cond(x > 0, lambda: one(x), lambda: x))] * 2,
        "lambdas": [tf.function(lambda x: total(x), autograph=False) for _ in VALUES],
    }[request.param]
    yield [lambda x, function=function: function(tf.constant(x)) for function in functions]


def test_threads_in_opposite_orders_are_refused(runs):
    for result in in_threads(runs, OPPOSITE):
        assert "made it in different threads" in result
    for result, expected in zip(in_threads(runs, OPPOSITE, overlap=True), SUMS):
        assert result == expected or "made it in different threads" in result


def test_threads_may_take_turns_in_one_order(runs):
    assert runs[0](1.0) == SIZE
    if RANK == 0:
        # This shifts the numbers that Python gives to later threads.
        threading.Thread(target=int).start()
    assert in_threads(runs, (0, 1)) == SUMS
    assert runs[1](1.0) == SIZE


def test_the_main_thread_does_not_match_another():
    function = tf.function(total, autograph=False)
    if RANK == 0:
        assert "Mismatched calls" in outcome(function, 1.0)
    else:
        assert "made it in a thread, and others in the main one" in in_threads([function], [0])[0]


@tf.function(autograph=False)
def first(x):
    return total(x)


@tf.function(autograph=False)
def second(x):
    return total(x)


def test_threads_may_run_different_functions_in_any_order():
    assert in_threads([first, second], OPPOSITE, overlap=True) == SUMS
    # Here the ranks also make the threads in different orders.
    results = in_threads([(first, second)[n] for n in OPPOSITE], (0, 1), overlap=True)
    assert (
        results
        == [VALUES[0] * (SIZE - 1) + VALUES[1], VALUES[1] * (SIZE - 1) + VALUES[0]][
            :: -1 if RANK == 1 else 1
        ]
    )
    with ThreadPoolExecutor(3) as pool:
        for _ in range(5):
            tasks = {n: pool.submit(outcome, (first, second)[n], VALUES[n]) for n in OPPOSITE}
            assert [tasks[n].result() for n in (0, 1)] == SUMS


def test_a_pool_may_run_one_function_only_in_turns():
    both = threading.Barrier(2)

    def together(value):
        both.wait()
        result = outcome(first, value)
        both.wait()
        return result

    with ThreadPoolExecutor(3) as pool:
        for result in pool.map(together, VALUES):
            assert "like tasks of a pool" in result
        for _ in range(5):
            assert [pool.submit(outcome, first, value).result() for value in VALUES] == SUMS


def delayed(x, number):
    """Holds one of two inputs back until the other's call is likely under way."""
    for _ in range(20 * (number == RANK % 2)):
        x = tf.numpy_function(lambda x: x, [x], x.dtype)
    return x


@graph_modes
@pytest.mark.parametrize("how", ["function", "branch", "scope"])
def test_uses_of_one_name_in_one_run_are_told_apart(run, how):
    inner = tf.function(lambda x: total(x, "same"), autograph=False)

    def scoped(x, scope):
        with tf.name_scope(scope):
            return hvd.allreduce(x, op=hvd.Sum, name="same", ignore_name_scope=True)

    def calls():
        x, y = (delayed(tf.constant(value), n) for n, value in enumerate(VALUES))
        if how == "function":
            return [inner(x), inner(y), total(3.0, "same")]
        if how == "branch":
            return [tf.cond(x > 0, lambda: inner(x), lambda: x), total(y, "same"), inner(3.0)]
        return [scoped(x, "a"), scoped(y, "b"), scoped(3.0, "c")]

    assert run(calls) == [*SUMS, 3 * SIZE]


@graph_modes
def test_the_gradients_of_two_uses_of_a_function_are_told_apart(run):
    inner = tf.function(lambda x: total(x), autograph=False)

    @tf.custom_gradient
    def late(x, number):
        return tf.identity(x), lambda gradient: (
            delayed(gradient, int(tf.get_static_value(number))),
            None,
        )

    @tf.function(autograph=False)
    def outer(xs):
        return sum(value * late(inner(x), n) for n, (x, value) in enumerate(zip(xs, VALUES)))

    def gradients():
        xs = [tf.constant(1.0), tf.constant(1.0)]
        with tf.GradientTape() as tape:
            tape.watch(xs)
            result = outer(xs)
        return tape.gradient(result, xs)

    assert run(gradients) == SUMS
    assert [float(each) for each in gradients()] == SUMS


def test_a_function_that_is_used_twice_has_a_second_derivative():
    square = tf.function(lambda x: total(x * x), autograph=False)
    x = tf.constant(3.0)
    with tf.GradientTape() as outer:
        outer.watch(x)
        with tf.GradientTape() as inner:
            inner.watch(x)
            y = tf.function(lambda x: square(x) + 10 * square(x), autograph=False)(x)
        slope = inner.gradient(y, x)
    assert (slope, outer.gradient(slope, x)) == (66 * SIZE, 22 * SIZE)


def test_a_gradient_of_ones_own_may_make_a_call():
    @tf.custom_gradient
    def copy(x):
        return tf.identity(x), lambda gradient: total(first(gradient))

    x = tf.constant(1.0)
    with tf.GradientTape() as tape:
        tape.watch(x)
        result = tf.function(copy, autograph=False)(x)
    assert tape.gradient(result, x) == SIZE * SIZE


@graph_modes
def test_ranks_may_take_different_branches_to_one_name(run):
    def calls():
        x = tf.constant(1.0)
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.cond(x > RANK, lambda: first(x), lambda: first(100 * x))
        return [y, tape.gradient(y, x), first(x)]

    assert run(calls) == [1 + 100 * (SIZE - 1), SIZE * (100 if RANK else 1), SIZE]


@graph_modes
def test_map_fn_keeps_elements_and_their_gradients_apart(run):
    def calls():
        xs = tf.range(8.0)
        with tf.GradientTape() as tape:
            tape.watch(xs)
            sums = tf.map_fn(total, xs, parallel_iterations=8)
        return sums, tape.gradient(sums, xs, tf.range(8.0))

    for result in run(calls):
        assert list(result) == [number * SIZE for number in range(8)]


@pytest.mark.parametrize("function", [total, first])
def test_a_call_in_the_map_of_a_dataset_is_refused(function):
    with pytest.raises(NotImplementedError, match="make the call in the step"):
        tf.data.Dataset.range(4).map(function, num_parallel_calls=2)


def test_a_function_may_loop_over_a_dataset():
    @tf.function
    def loop(dataset):
        result = tf.constant(0, tf.int64)
        for number in dataset:
            result += total(number)
        return result

    assert loop(tf.data.Dataset.range(4)) == 6 * SIZE


def test_a_call_refused_while_one_rank_traces_shifts_no_other():
    def calls(refused):
        with suppress(ValueError):
            hvd.allreduce(1.0, op=hvd.Sum, average=True if refused else None)
        return total(100.0)

    with pytest.raises(FAILURES, match="went on after" if RANK == 0 else "Mismatched calls"):
        tf.function(calls, autograph=False)(RANK == 0)
    assert tf.function(calls, autograph=False)(True) == 100 * SIZE


def test_a_call_refused_as_one_rank_runs_it_shifts_no_later_step():
    @tf.function(autograph=False)
    def deal(value, splits):
        return hvd.alltoall(tf.fill([SIZE], value), splits)[0]

    good, bad = tf.ones([SIZE], tf.int32), tf.fill([SIZE], 2)
    with pytest.raises(BAD_ARGUMENTS):
        deal(tf.constant(0), bad)
    assert deal(tf.constant(1), good)[0] == 1
    if RANK == 0:
        with pytest.raises(BAD_ARGUMENTS):
            deal(tf.constant(2), bad)
    with pytest.raises(FAILURES, match="went on after" if RANK == 0 else "Mismatched calls"):
        deal(tf.constant(2 if RANK else 3), good)
