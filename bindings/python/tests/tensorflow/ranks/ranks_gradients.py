"""The gradients of the collectives, and the tape."""

import re
import time

import keras
import numpy as np
import pytest
import tensorflow as tf
from modes import FAILURES, RANK, RANKS, SIZE, eager, every_mode, session, traced
from numpy.testing import assert_allclose

import halay.tensorflow as hvd

MEAN = (SIZE + 1) / 2
tape_modes = pytest.mark.parametrize("run", [eager, traced])


def gradient_of(collective, rows, weights=lambda result: RANK + 1.0):
    x = tf.ones([rows, 2])
    if not tf.compat.v1.executing_eagerly_outside_functions():
        result = collective(x)
        return tf.gradients(result * weights(result), x)[0]
    with tf.GradientTape() as tape:
        tape.watch(x)
        result = collective(x)
        weighted = result * weights(result)
    return tape.gradient(weighted, x)


def row_numbers(result):
    return (RANK + 1.0) * tf.range(tf.shape(result)[0], dtype=tf.float32)[:, None]


@every_mode
@pytest.mark.parametrize(
    ("collective", "expected"),
    [
        (hvd.allreduce, MEAN),
        (lambda x: hvd.allreduce(x, op=hvd.Sum, prescale_factor=2.0), 2 * SIZE * MEAN),
        (
            lambda x: hvd.grouped_allreduce([x, 2 * x, tf.constant([1])], op=hvd.Sum)[1],
            2 * SIZE * MEAN,
        ),
        (lambda x: hvd.broadcast(x, 1), MEAN if RANK == 1 else 0),
        (hvd.alltoall, [[rank + 1] * 2 for rank in RANKS]),
        (hvd.reducescatter, [[rank + 1] * 2 for rank in RANKS]),
        (
            lambda x: hvd.grouped_reducescatter([x], op=hvd.Sum, postscale_factor=3.0)[0],
            [[3 * SIZE * (rank + 1)] * 2 for rank in RANKS],
        ),
    ],
)
def test_gradients_are_horovods(run, collective, expected):
    assert_allclose(run(lambda: gradient_of(collective, SIZE)), expected)


@every_mode
def test_allgather_gives_a_rank_the_gradient_of_its_rows(run):
    gradient = run(lambda: gradient_of(hvd.allgather, RANK + 1, row_numbers))
    start = sum(range(RANK + 1))
    assert_allclose(gradient[:, 0], MEAN * np.arange(start, start + RANK + 1))


@every_mode
def test_rows_that_alltoall_did_not_send_have_no_gradient(run):
    splits = [0] * (SIZE - 1) + [2]
    gradient = run(lambda: gradient_of(lambda x: hvd.alltoall(x, splits)[0], 3))
    assert_allclose(gradient[:, 0], [SIZE, SIZE, 0])


def test_alltoall_takes_a_gradient_of_another_type():
    x = tf.Variable(tf.ones([SIZE], tf.float64))
    with tf.GradientTape() as tape:
        result = hvd.alltoall(x)
    assert_allclose(tape.gradient(result, x, tf.ones([SIZE], tf.float32)), 1)


def test_a_gradient_has_a_gradient():
    x = tf.Variable(1.0)
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            y = hvd.allreduce(x, op=hvd.Sum) ** 3
        first = inner.gradient(y, x)
    assert (first, outer.gradient(first, x)) == (3 * SIZE**3, 6 * SIZE**3)


def gradients(variables, wrap=hvd.DistributedGradientTape, **options):
    """Each rank's own are RANK + 1."""
    with tf.GradientTape() as tape:
        loss = (RANK + 1.0) * tf.add_n([tf.reduce_sum(each) for each in tf.nest.flatten(variables)])
    return wrap(tape, **options).gradient(loss, variables)


@tape_modes
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, MEAN),
        ({"op": hvd.Sum}, SIZE * MEAN),
        ({"gradient_predivide_factor": 4.0}, MEAN),
        ({"compression": hvd.Compression.fp16, "groups": 2, "num_groups": 2}, MEAN),
    ],
)
def test_tape(run, options, expected):
    of_keras = getattr(keras, "Variable", tf.Variable)([1.0])  # Keras 2 has TensorFlow's.
    variables = {"a": tf.Variable([1.0, 2.0]), "b": [tf.Variable(1.0), of_keras]}
    found = run(lambda: gradients(variables, **options))
    for gradient in (found["a"], *found["b"]):
        assert_allclose(gradient, expected)


def test_predivision_comes_before_the_sum():
    variable = tf.Variable(1.0)
    with hvd.DistributedGradientTape(tf.GradientTape(), gradient_predivide_factor=8.0) as tape:
        loss = variable * 3e38
    assert_allclose(tape.gradient(loss, variable), 3e38, rtol=1e-6)


def test_the_wrapper_is_still_a_tape():
    x = tf.constant(2.0)
    with hvd.DistributedGradientTape(tf.GradientTape(persistent=True)) as tape:
        tape.watch(x)
        y = x * x
    assert tape.gradient(y, x, tf.constant(RANK + 1.0), True) == 4 * MEAN
    assert tape.gradient(y, [x, tf.Variable(1.0)]) == [4, None]


def test_a_gradient_travels_while_the_backward_pass_goes_on(shared_folder):
    """The first layer's backward step waits until the timeline shows the last layer's gradient."""
    trace = shared_folder / "trace.json"

    def has_travelled():
        deadline = time.monotonic() + 60
        while not (found := trace.exists() and re.search(r'"bytes": ?4444\b', trace.read_text())):
            assert time.monotonic() < deadline
            time.sleep(0.05)
        return bool(found)

    @tf.custom_gradient
    def first_layer(x):
        def backward(gradient):
            return gradient * tf.cast(tf.py_function(has_travelled, [], tf.bool), tf.float32)

        return tf.identity(x), backward

    hvd.start_timeline(trace)
    with session(threads=2) as opened:
        weights = [tf.ones([]), tf.ones([1111])]
        with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
            tape.watch(weights)
            loss = (RANK + 1.0) * tf.reduce_mean(first_layer(weights[0]) * weights[1])
        first, last = opened.run(tape.gradient(loss, weights))
    hvd.stop_timeline()
    assert_allclose([first, last.sum()], MEAN, rtol=1e-4)


@tape_modes
@pytest.mark.parametrize("as_dense", [False, True])
def test_tape_with_an_embedding(run, as_dense):
    table = tf.Variable(tf.ones([SIZE, 2]))

    def step():
        with tf.GradientTape() as tape:
            loss = tf.gather(table, [RANK]) * (RANK + 1.0)
        tape = hvd.DistributedGradientTape(
            tape, sparse_as_dense=as_dense, gradient_predivide_factor=2.0
        )
        gradient = tape.gradient(loss, table)
        assert isinstance(gradient, tf.IndexedSlices) != as_dense
        return tf.convert_to_tensor(gradient)

    assert_allclose(run(step)[:, 0], (np.arange(SIZE) + 1) / SIZE, rtol=1e-6)


@tape_modes
def test_ranks_that_lack_different_gradients_get_an_error(run):
    variables = [tf.Variable([1.0, 1.0]), tf.Variable([1.0, 1.0])]

    def step():
        with tf.GradientTape() as tape:
            loss = 2 * variables[RANK == 0]
        return hvd.DistributedGradientTape(tape).gradient(loss, variables)[RANK == 0]

    with pytest.raises(FAILURES, match="Mismatched"):
        run(step)


@tape_modes
def test_ranks_with_different_numbers_of_variables_get_an_error(run):
    variables = [tf.Variable(1.0) for _ in range(RANK + 1)]
    with pytest.raises(FAILURES, match="Mismatched"):
        run(lambda: gradients(variables))


@tape_modes
@pytest.mark.parametrize("scale", [False, True])
def test_local_layers_keep_their_gradients(run, scale):
    layer = keras.layers.Dense(1, use_bias=False)
    layer.build((None, 1))
    variables = [layer.kernel, tf.Variable(1.0)]
    options = {"local_layers": layer, "scale_local_gradients": scale}
    local, shared = run(lambda: gradients(variables, hvd.PartialDistributedGradientTape, **options))
    assert_allclose([local.item(), shared], [(RANK + 1) / (SIZE if scale else 1), MEAN], rtol=1e-6)


def test_local_and_global_gradients():
    local, shared = tf.Variable(1.0), tf.Variable(1.0)
    with hvd.DistributedGradientTape(tf.GradientTape(), scale_local_gradients=False) as tape:
        loss = (RANK + 1.0) * (local + shared)
    tape.register_local_source(local)
    [(first, own)], [(second, mean)] = tape.get_local_and_global_gradients(loss, [shared, local])
    assert first is local and second is shared
    assert (own, mean) == (RANK + 1, MEAN)


def test_tape_in_a_process_set_leaves_the_others_alone(ends):
    expected = np.mean(ends.ranks) + 1 if ends.included() else RANK + 1
    assert gradients(tf.Variable(1.0), process_set=ends) == expected


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"op": hvd.Sum, "gradient_predivide_factor": 2.0}, "give op=Average"),
        ({"gradient_predivide_factor": 0.0}, "above 0"),
        ({"groups": -1}, "groups is -1"),
        ({"local_layers": ["dense"]}, "give a Keras layer"),
    ],
)
def test_bad_options(options, text):
    with pytest.raises(ValueError, match=text):
        hvd.PartialDistributedGradientTape(tf.GradientTape(), **options)
