"""`DistributedOptimizer`, the hook and elastic state, mostly in TF1 graphs."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from faults import broadcasts_fail_after
from modes import RANK, SIZE, session
from numpy.testing import assert_allclose

import halay.tensorflow as hvd

v1 = tf.compat.v1
MEAN = (SIZE + 1) / 2


@pytest.fixture(params=[False, True])
def use_resource(request):
    """False is what `disable_v2_behavior` gives: the old variables, and the old control flow."""
    if not request.param:
        v1.disable_control_flow_v2()
    yield request.param
    v1.enable_control_flow_v2()


def descend(steps, use_resource=True, local=False, **options):
    """The weight after each step. A rank's own gradient is RANK + 1, and the rate is 1."""
    with session() as opened:
        weight = v1.Variable(0.0, use_resource=use_resource)
        unused = v1.Variable(0.0)
        step = v1.train.get_or_create_global_step()
        optimizer = hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(1.0), **options)
        if local:
            optimizer.register_local_var(weight)
        train = optimizer.minimize(weight * (RANK + 1), step, [weight, unused])
        opened.run([v1.global_variables_initializer(), v1.local_variables_initializer()])
        weights = [opened.run(train) or -opened.run(weight) for _ in range(steps)]
        assert opened.run(step) == steps
        return weights


def test_optimizer_averages(use_resource):
    assert_allclose(descend(2, use_resource), [MEAN, 2 * MEAN])


@pytest.mark.parametrize(("average", "factor"), [(False, 2), (True, 1)])
def test_passes_are_summed_unless_averaged(use_resource, average, factor):
    options = {"backward_passes_per_step": 2, "average_aggregated_gradients": average}
    assert_allclose(descend(4, use_resource, **options), np.array([0, 1, 1, 2]) * factor * MEAN)


def test_a_local_variable():
    assert_allclose(descend(1, local=True), (RANK + 1) / SIZE)
    assert_allclose(descend(1, local=True, scale_local_gradients=False), RANK + 1)


def test_adasum_combines_the_updates(use_resource):
    """Adam's first updates are 0.5 on every rank, and equal ones come back unchanged."""
    with session() as opened:
        weight = v1.Variable(tf.ones([SIZE + 1]), use_resource=use_resource)
        optimizer = hvd.DistributedOptimizer(v1.train.AdamOptimizer(0.5), op=hvd.Adasum)
        train = optimizer.minimize(tf.reduce_sum(weight * tf.one_hot(RANK, SIZE + 1)))
        opened.run(v1.global_variables_initializer())
        opened.run(train)
        assert_allclose(opened.run(weight), [0.5] * SIZE + [1], rtol=1e-4)
        assert optimizer.get_slot_names() == ["m", "v"]
        # The moments have seen only this rank's gradient.
        assert np.flatnonzero(opened.run(optimizer.get_slot(weight, "m"))) == [RANK]
        assert len(optimizer.variables()) == 4


def test_a_tf1_optimizer_in_eager_code():
    weight = tf.Variable(0.0)
    optimizer = hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(1.0))
    optimizer.minimize(lambda: weight * (RANK + 1), var_list=[weight])
    assert weight == -MEAN


@pytest.mark.parametrize("wrap", [lambda step: step, tf.function])
def test_a_keras_optimizer_in_a_loop_of_ones_own(wrap):
    weight = tf.Variable([0.0, 0.0])
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), backward_passes_per_step=2)

    @wrap
    def step():
        slices = tf.IndexedSlices(tf.constant([RANK + 1.0]), tf.constant([1]), tf.constant([2]))
        optimizer.apply([slices], [weight])

    weights = [step() or weight.numpy() for _ in range(3)]
    assert_allclose(weights, [[0, 0], [0, -2 * MEAN], [0, -2 * MEAN]])


def test_hook_broadcasts_the_global_variables(use_resource):
    with tf.Graph().as_default():
        shared = v1.Variable(RANK, use_resource=use_resource)
        own = v1.Variable(RANK, collections=[v1.GraphKeys.LOCAL_VARIABLES])
        hooks = [hvd.BroadcastGlobalVariablesHook(1, device="/cpu:0")]
        with v1.train.MonitoredTrainingSession(hooks=hooks) as monitored:
            assert monitored.run([shared, own]) == [1, RANK]


def test_only_a_graph_has_global_variables():
    with pytest.raises(RuntimeError, match="call broadcast_variables"):
        hvd.broadcast_global_variables(0)
    with pytest.raises(ValueError, match="give variables"):
        hvd.elastic.TensorFlowState()


def test_state_of_eager_variables():
    weight = tf.Variable(RANK)
    state = hvd.elastic.TensorFlowState([weight], batch=RANK + 10)
    state.sync()
    assert (weight, state.batch) == (0, 10)
    weight.assign(5)
    state.commit()
    weight.assign(6)
    state.batch = 11
    state.restore()
    assert (weight, state.batch) == (5, 10)


@pytest.mark.parametrize("calls_that_arrive", range(4))
def test_a_sync_that_fails_leaves_the_commit_whole(calls_that_arrive):
    weight = tf.Variable(RANK)
    state = hvd.elastic.TensorFlowState([weight], batch=RANK)
    with broadcasts_fail_after(calls_that_arrive), pytest.raises(hvd.HalayError, match="lost"):
        state.sync()
    state.restore()
    assert (weight, state.batch) == (RANK, RANK)


def test_state_in_a_session_forgets_the_passes_of_a_step(use_resource):
    with session() as opened:
        weight = v1.Variable(float(RANK), use_resource=use_resource)
        descent = v1.train.GradientDescentOptimizer(1.0)
        train = hvd.DistributedOptimizer(descent, backward_passes_per_step=2).minimize(weight * 1)
        opened.run([v1.global_variables_initializer(), v1.local_variables_initializer()])
        opened.graph.finalize()
        state = hvd.elastic.TensorFlowState(session=opened)
        state.sync()
        assert [opened.run(train) or opened.run(weight) for _ in range(3)] == [0, -2, -2]
        state.restore()
        assert [opened.run(train) or opened.run(weight) for _ in range(2)] == [0, -2]


def test_run_does_not_retry_a_mismatch_in_a_graph():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])

    @hvd.elastic.run
    def train(state):
        tf.function(lambda: hvd.allreduce(tf.ones([RANK + 1])))()

    with pytest.raises(tf.errors.FailedPreconditionError, match="Mismatched"):
        train(hvd.elastic.TensorFlowKerasState(model, keras.optimizers.SGD(), None, epoch=0))


def test_keras_leaves_xla_off_where_there_is_a_gpu(monkeypatch):
    gpu = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda *_: [gpu])
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    distributed = hvd.DistributedOptimizer(keras.optimizers.SGD())
    model.compile(keras.optimizers.SGD(), "mse")
    assert model.jit_compile
    model.compile(distributed, "mse")
    assert not model.jit_compile
    monkeypatch.undo()
    model.compile(distributed, "mse", jit_compile=True)
    with pytest.raises(NotImplementedError, match="XLA cannot compile"):
        model.train_on_batch(np.ones((1, 1)), np.ones((1, 1)))


def test_sync_batch_normalization_is_the_one_of_keras():
    import halay.tensorflow.keras

    assert hvd.SyncBatchNormalization is halay.tensorflow.keras.SyncBatchNormalization
