"""The callbacks and the elastic state of halay.keras, on any Keras."""

import numpy as np
import pytest
from faults import broadcasts_fail_after
from models import (
    KERAS_2,
    RANK,
    SIZE,
    STEPS,
    assert_same_on_all_ranks,
    assert_same_variables,
    compiled,
    dtype_policy,
    fit_shard,
    keras,
    network,
    value,
)
from numpy.testing import assert_allclose

import halay.keras as hvd
from halay.keras import callbacks, elastic

SGD = keras.optimizers.SGD
LEGACY = [keras.optimizers.legacy.SGD, keras.optimizers.legacy.RMSprop] if KERAS_2 else []


def distributed(optimizer, seed=0, **options):
    return compiled(network(seed), hvd.DistributedOptimizer(optimizer, **options))


def after_each_batch(record):
    values = []

    class Recorder(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            # On JAX, reading `self.model` brings the variables up to date.
            values.append(record(self.model))

    return values, Recorder()


def test_broadcast_reaches_ranks_that_have_not_built_the_model():
    keras.utils.set_random_seed(RANK)
    model = keras.Sequential([keras.layers.Dense(1)])
    if RANK == 1:
        model.build((None, 3))
    compiled(model, hvd.DistributedOptimizer(SGD(0.1 + 0.1 * RANK, 0.9)))
    fit_shard(model, callbacks.BroadcastGlobalVariablesCallback(1))
    assert_same_on_all_ranks(model.weights + model.optimizer.variables)
    assert_allclose(value(model.optimizer.learning_rate), 0.2)


def test_broadcast_leaves_local_variables_and_their_momentum():
    model = distributed(SGD(0.1, 0.9), RANK)
    local = model.layers[0].kernel
    model.optimizer.register_local_var(local)
    callback = callbacks.BroadcastGlobalVariablesCallback(0, "", local)
    fit_shard(model, callback, steps_per_epoch=1)
    assert_same_on_all_ranks(model.weights[1:] + model.optimizer.momentums[1:])
    for variable in (local, model.optimizer.momentums[0]):
        assert len(set(hvd.allgather_object(value(variable).tobytes()))) == SIZE
    with pytest.raises(ValueError, match="is no variable"):
        callbacks.BroadcastGlobalVariablesCallback(0, local_variables=["kernel"])


def test_broadcast_starts_weights_with_local_gradients_alike_and_then_leaves_them():
    model = network(RANK)
    local = model.layers[0]
    compiled(model, hvd.PartialDistributedOptimizer(SGD(0.0), local_layers=local))
    fit_shard(model, callbacks.BroadcastGlobalVariablesCallback(0), steps_per_epoch=1)
    assert_same_on_all_ranks(model.weights)
    local.bias.assign(np.full(4, RANK, "float32"))
    fit_shard(model, callbacks.BroadcastGlobalVariablesCallback(0), steps_per_epoch=1)
    assert_allclose(value(local.bias), RANK)


def test_broadcast_in_a_loop_that_calls_it():
    model, callback = network(RANK), callbacks.BroadcastGlobalVariablesCallback(0)
    callback.set_model(compiled(model, SGD(0.1 + RANK)))
    callback.on_train_batch_end(0)
    assert_same_on_all_ranks(model.weights + model.optimizer.variables)


def test_metrics_are_averaged_in_place():
    pairs = [("loss", float(RANK)), ("each", np.array([1, RANK])), ("note", "text")]
    logs = dict(pairs[::-1] if RANK else [*pairs, ("val_loss", 7.0)])
    callbacks.MetricAverageCallback().on_epoch_end(0, logs)
    assert_allclose(logs.pop("each"), [1, (SIZE - 1) / 2])
    assert logs == {"loss": (SIZE - 1) / 2, "note": "text", **({} if RANK else {"val_loss": 7})}


def test_history_has_the_averages():
    history = fit_shard(distributed(SGD()), callbacks.MetricAverageCallback()).history
    assert hvd.allgather_object(history) == [history] * SIZE


def rates(callback, epochs):
    model = compiled(network(), SGD(0.5), run_eagerly=True)
    seen, recorder = after_each_batch(lambda model: value(model.optimizer.learning_rate))
    history = fit_shard(model, callback, recorder, epochs=epochs).history
    assert_allclose(history["lr"], seen[STEPS - 1 :: STEPS])
    return seen


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((0.1, 0.5, 1, 3), np.repeat([0.5, 0.1, 0.05, 0.05], STEPS)),
        ((0.1, lambda epoch: epoch + 1), np.repeat([0.1, 0.2], STEPS)),
        ((0.1, lambda epoch: epoch, 0, None, False), 0.1 * np.arange(STEPS) / STEPS),
        ((0.1, lambda epoch: epoch, 0, None, False, True, 100), 0.001 * np.arange(STEPS)),
    ],
)
def test_schedule(arguments, expected):
    callback = callbacks.LearningRateScheduleCallback(*arguments)
    assert_allclose(rates(callback, len(expected) // STEPS), expected, rtol=1e-6)


def test_warmup_rises_to_the_initial_rate(capsys):
    found = rates(callbacks.LearningRateWarmupCallback(0.1, 2, verbose=1), 3)
    expected = [*np.linspace(0.1 / SIZE, 0.1, 2 * STEPS + 1)[1:], *[0.1] * STEPS]
    assert_allclose(found, expected, rtol=1e-6)
    assert ("warmed up to 0.1" in capsys.readouterr().out) == (RANK == 0)


def test_warmup_reaches_the_rate_with_several_steps_to_a_call():
    model = compiled(network(), SGD(0.5), run_eagerly=not KERAS_2, steps_per_execution=2)
    fit_shard(model, callbacks.LearningRateWarmupCallback(0.1, 1))
    assert_allclose(value(model.optimizer.learning_rate), 0.1)


@pytest.mark.parametrize("kind", [SGD, keras.optimizers.RMSprop, *LEGACY])
@pytest.mark.parametrize("correction", [False, True])
def test_momentum_correction_stops_the_weights_with_the_rate(kind, correction):
    model = compiled(network(), kind(0.1, momentum=0.9))
    seen, recorder = after_each_batch(lambda model: value(model.weights[0]))
    schedule = callbacks.LearningRateScheduleCallback(0.1, 0.0, momentum_correction=correction)
    fit_shard(model, schedule, recorder, epochs=2)
    assert np.array_equal(seen[STEPS - 1], seen[-1]) == correction


def test_a_smooth_schedule_needs_the_length_of_an_epoch():
    callback = callbacks.LearningRateWarmupCallback(0.1)
    callback.set_params({"steps": None})
    with pytest.raises(ValueError, match="give steps_per_epoch"):
        callback.on_train_begin()


def test_best_model_checkpoint(tmp_path):
    model = compiled(network(), SGD())
    callback = callbacks.BestModelCheckpoint("loss", 0, True, "min")
    with pytest.raises(ValueError, match="set its filepath"):
        fit_shard(model, callback)
    callback.filepath = str(tmp_path / "{epoch}.weights.h5")
    for epoch, loss in enumerate([3.0, 4.0, 2.0]):
        callback.on_epoch_end(epoch, {"loss": loss})
    assert sorted(path.name[0] for path in tmp_path.iterdir()) == ["1", "3"]


def test_state_syncs_and_restores():
    model = distributed(keras.optimizers.Adam(0.1 + RANK), RANK)
    state = elastic.KerasState(model, epoch=RANK)
    state.sync()
    assert state.epoch == 0
    assert_same_variables(model.weights, network().weights, 0)
    fit_shard(model)
    assert_same_on_all_ranks(model.weights + model.optimizer.variables)
    state.restore()
    assert_same_variables(model.weights, network().weights, 0)
    assert value(model.optimizer.iterations) == 0
    with pytest.raises(ValueError, match=r"model\.build"):
        elastic.KerasState(keras.Sequential([keras.layers.Dense(1)]))


@pytest.mark.parametrize("calls_that_arrive", range(4))
def test_a_sync_that_fails_leaves_the_commit_whole(calls_that_arrive):
    model = distributed(SGD(0.1 + RANK), RANK)
    state = elastic.KerasState(model, epoch=RANK)
    with broadcasts_fail_after(calls_that_arrive), pytest.raises(hvd.HalayError, match="lost"):
        state.sync()
    state.restore()
    assert state.epoch == RANK
    assert_same_variables(model.weights, network(RANK).weights, 0)
    assert_allclose(value(model.optimizer.learning_rate), 0.1 + RANK)


def test_state_has_the_loss_scale_that_compile_added():
    with dtype_policy("mixed_float16"):
        model, optimizer = network(), hvd.DistributedOptimizer(SGD())
    state = elastic.KerasState(compiled(model, optimizer), optimizer)
    wrapper = model.optimizer
    scale = wrapper._loss_scale.current_loss_scale if KERAS_2 else wrapper.dynamic_scale
    scale.assign(1.0)
    state.restore()
    assert value(scale) == wrapper.initial_scale


def test_restoring_forgets_the_passes_of_a_step():
    model = distributed(SGD(0.1), backward_passes_per_step=2)
    state = elastic.KerasState(model)
    fit_shard(model, steps_per_epoch=1)
    state.restore()
    fit_shard(model, steps_per_epoch=1)
    assert_same_variables(model.weights, network().weights, 0)


@pytest.mark.parametrize(
    ("first", "steps_per_execution", "expected"),
    [
        (STEPS - 1, 1, [(6, 0), (6, 1), (6, 3), (7, 0)]),
        # No commit has an epoch's last batch without its end.
        (0, 2, [(5, 2), (6, 0), (6, 2), (7, 0)]),
    ],
)
def test_callbacks_finish_a_resumed_epoch_and_commit(first, steps_per_execution, expected):
    commits = []

    class Recording(elastic.KerasState):
        def commit(self):
            commits.append((self.epoch, self.batch))

    model = distributed(SGD(0.1))
    model.steps_per_execution = steps_per_execution
    state = Recording(model, epoch=5, batch=first)
    counters = elastic.UpdateEpochStateCallback(state), elastic.UpdateBatchStateCallback(state)
    fit_shard(model, *counters, elastic.CommitStateCallback(state, 2), epochs=2)
    assert commits == expected
    assert value(model.optimizer.iterations) == 2 * STEPS - first
