"""What only Keras 2 has: legacy optimizers, `compute_gradients`, and its own way to run `fit`."""

import numpy as np
import pytest
import tensorflow as tf
from models import (
    RANK,
    SIZE,
    STEPS,
    LossScale,
    assert_same_on_all_ranks,
    assert_same_variables,
    compiled,
    fit_shard,
    keras,
    network,
    value,
)

import halay.tensorflow
import halay.tensorflow.keras as hvd

TOTAL = SIZE * (SIZE + 1) / 2
new, legacy = keras.optimizers, keras.optimizers.legacy
both_kinds = pytest.mark.parametrize("kind", [new, legacy], ids=["new", "legacy"])
Broadcast = hvd.callbacks.BroadcastGlobalVariablesCallback


def summing(kind):
    """A sum shows a gradient that is combined twice, as an average would not."""
    return halay.tensorflow.DistributedOptimizer(kind.SGD(1.0), op=hvd.Sum), tf.Variable(0.0)


@both_kinds
def test_each_way_to_take_a_step_combines_once(kind):
    optimizer, x = summing(kind)
    optimizer.minimize(lambda: (RANK + 1) * x, [x])
    assert value(x) == -TOTAL
    ((gradient, _),) = optimizer._compute_gradients(lambda: (RANK + 1) * x, [x])
    assert value(gradient) == TOTAL
    optimizer.apply_gradients([(gradient / 2, x)])
    assert value(x) == -1.5 * TOTAL
    optimizer.apply_gradients([(tf.constant(RANK + 1.0), x)])
    assert value(x) == -2.5 * TOTAL


def test_gradients_that_pass_between_functions_are_combined_once():
    optimizer, x = summing(new)
    compute = tf.function(lambda: optimizer.compute_gradients(lambda: (RANK + 1) * x, [x])[0][0])
    for _ in range(2):
        optimizer.apply_gradients([(compute(), x)])
    assert value(x) == -2 * TOTAL


@both_kinds
def test_an_overflow_in_a_local_gradient_is_skipped_by_all(kind):
    optimizer = hvd.DistributedOptimizer(LossScale(kind.SGD(1.0), initial_scale=4.0))
    rows, local = tf.Variable([0.0, 0.0]), tf.Variable(0.0)
    optimizer.register_local_var(local)

    def loss(factor):
        return tf.reduce_sum(tf.gather(rows, tf.zeros([RANK], tf.int32))) + factor * local

    optimizer.minimize(lambda: loss(np.inf if RANK else 1.0), [rows, local])
    assert (value(rows[0]), value(local), value(optimizer.loss_scale)) == (0, 0, 2)
    optimizer.minimize(lambda: loss(1.0), [rows, local])
    assert value(rows[0]) == -(SIZE - 1) / 2


def test_under_loss_scaling_ranks_must_lack_the_same_gradients():
    optimizer = hvd.DistributedOptimizer(LossScale(new.SGD()))
    gradients = [tf.constant(1.0), None][:: 1 if RANK else -1]
    with pytest.raises((hvd.HalayError, tf.errors.OpError), match="disagree"):
        optimizer.apply_gradients(zip(gradients, [tf.Variable(0.0), tf.Variable(0.0)]))


def test_a_legacy_optimizer_resumes_from_one_ranks_file(tmp_path):
    def fresh(seed):
        return compiled(network(seed), hvd.DistributedOptimizer(legacy.Adam(0.1)))

    unbroken = fresh(0)
    fit_shard(unbroken)
    unbroken.save(tmp_path / "last.h5")
    resumed = fresh(RANK) if RANK else hvd.load_model(tmp_path / "last.h5", legacy_opts=True)
    fit_shard(resumed, Broadcast(0))
    fit_shard(unbroken)
    assert type(resumed.optimizer) is legacy.Adam
    assert_same_variables(resumed.weights, unbroken.weights, 0)


def test_legacy_state_is_synced_whatever_order_made_it():
    model, optimizer = network(), legacy.Adam(0.1 + RANK)
    optimizer._create_all_weights(model.weights[:: -1 if RANK else 1])
    optimizer.get_slot(model.weights[0], "v").assign_add(tf.ones((3, 4)) + RANK)
    halay.tensorflow.elastic.TensorFlowKerasState(model, optimizer).sync()
    assert value(optimizer.get_slot(model.weights[0], "v")).max() == 1
    assert value(optimizer.lr) == np.float32(0.1)


def test_the_copy_of_a_legacy_optimizer_has_its_state():
    original, x = legacy.SGD(1.0, 0.5), tf.Variable(0.0)
    original.apply_gradients([(tf.constant(2.0), x)])
    hvd.DistributedOptimizer(original).apply_gradients([(tf.constant(0.0), x)])
    assert (value(x), value(original.get_slot(x, "momentum"))) == (-3, -2)


def test_no_batch_size_needs_a_new_trace_and_a_saved_model_has_no_call(tmp_path):
    model = compiled(network(RANK), hvd.DistributedOptimizer(new.SGD()))
    saver = keras.callbacks.ModelCheckpoint(str(tmp_path / "saved"))
    fit_shard(model, Broadcast(0), saver, batch=3)
    fit_shard(model, batch=3)
    # TensorFlow traces a function twice if it makes variables.
    assert model.train_tf_function.experimental_get_tracing_count() == 2
    assert value(model.optimizer.iterations) == 2 * (STEPS - 1)
    assert_same_on_all_ranks(model.weights)
    assert b"Halay" not in (tmp_path / "saved/saved_model.pb").read_bytes()


def test_a_tf1_graph_is_refused():
    with tf.Graph().as_default(), pytest.raises(ValueError, match="needs eager execution"):
        hvd.DistributedOptimizer(legacy.SGD())
