"""Optimizers, layers and collectives of halay.keras, on any Keras."""

import sys
from contextlib import nullcontext

import numpy as np
import pytest
from models import (
    BACKEND,
    BATCH,
    KERAS_2,
    RANK,
    SIZE,
    STEPS,
    LossScale,
    Variable,
    X,
    Y,
    assert_same_on_all_ranks,
    assert_same_variables,
    compiled,
    dtype_policy,
    fit_all,
    fit_shard,
    keras,
    network,
    only_if,
    to_tensor,
    value,
)
from numpy.testing import assert_allclose, assert_array_equal

import halay.keras as hvd

MEAN = (SIZE + 1) / 2
SGD, Adam = keras.optimizers.SGD, keras.optimizers.Adam


def test_collectives_on_values():
    assert value(hvd.allreduce(RANK + 1.0, "mean")) == MEAN
    fp16 = hvd.Compression.fp16
    assert value(hvd.allreduce([1.0001], None, None, 2.0, 3.0, hvd.Sum, fp16)) == 6 * SIZE
    assert_array_equal(value(hvd.allgather(np.array([RANK]), "ranks")), range(SIZE))
    assert value(hvd.broadcast(RANK, 1, "root")) == 1
    assert value(hvd.reducescatter(np.arange(SIZE), "share", hvd.Sum)) == RANK * SIZE
    with pytest.raises(RuntimeError, match="BroadcastGlobalVariablesCallback"):
        hvd.broadcast_global_variables(0)


def test_fit_with_an_embedding():
    def model(optimizer):
        keras.utils.set_random_seed(0)
        layers = [keras.layers.Embedding(len(X), 1), keras.layers.Flatten()]
        return compiled(keras.Sequential([keras.Input((1,), dtype="int32"), *layers]), optimizer)

    ids = np.arange(len(X))[:, None] % 5
    ours, alone = model(hvd.DistributedOptimizer(SGD(0.1))), model(SGD(0.1))
    ours.fit(ids[RANK::SIZE], Y[RANK::SIZE], BATCH, shuffle=False, verbose=0)
    alone.fit(ids, Y, BATCH * SIZE, shuffle=False, verbose=0)
    assert_same_variables(ours.weights, alone.weights)


@pytest.mark.parametrize(("average", "rate"), [(True, 0.1), (False, 0.2)])
def test_passes_are_summed_unless_averaged(average, rate):
    passes = {"backward_passes_per_step": 2, "average_aggregated_gradients": average}
    ours = compiled(network(), hvd.DistributedOptimizer(SGD(0.1, 0.9), **passes))
    fit_shard(ours)
    alone = compiled(network(), SGD(rate, 0.9))
    fit_all(alone, batch=2 * BATCH)
    assert_same_variables(ours.weights, alone.weights)
    assert value(ours.optimizer.iterations) == STEPS


def descend(optimizer, variables):
    """A rank's own gradients are RANK + 1, and the last variable has none."""
    gradients = [to_tensor(np.full(each.shape, RANK + 1, "float32")) for each in variables[:-1]]
    with nullcontext() if KERAS_2 else pytest.warns(UserWarning, match="Gradients do not exist"):
        optimizer.apply_gradients(zip([*gradients, None], variables))
    return [-value(each).item() for each in variables]


def scalars(count):
    return [Variable(0.0) for _ in range(count)]


def test_arguments_in_horovods_order():
    arguments = ("", "", hvd.Compression.fp16, True, 1.0, hvd.Sum, 1, False, 0, 2)
    optimizer = hvd.DistributedOptimizer(SGD(1.0), "summing", *arguments, hvd.global_process_set)
    assert descend(optimizer, scalars(2)) == [SIZE * MEAN, 0]
    assert optimizer.name == "summing"


def test_local_variables_and_layers():
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    layer.build((None, 1))
    optimizer = hvd.PartialDistributedOptimizer(SGD(1.0), local_layers=[layer])
    variables = [layer.kernel, *scalars(3)]
    optimizer.register_local_var(variables[1])
    own = (RANK + 1) / SIZE
    assert_allclose(descend(optimizer, variables), [own, own, MEAN, 0], rtol=1e-6)


def test_process_set(ends):
    expected = np.mean(ends.ranks) + 1 if ends.included() else RANK + 1
    assert descend(hvd.DistributedOptimizer(SGD(1.0), process_set=ends), scalars(2))[0] == expected


def test_the_copy_has_the_state_and_leaves_the_original_alone():
    original, variables = SGD(1.0, 0.5, weight_decay=0.5), scalars(3)
    original.exclude_from_weight_decay(variables[:1])
    assert descend(original, variables)[0] == RANK + 1
    copy = hvd.DistributedOptimizer(original)
    assert type(copy) is type(original)
    assert descend(copy, variables)[0] == 1.5 * (RANK + 1) + MEAN
    assert (value(original.iterations), value(copy.iterations)) == (1, 2)


@pytest.mark.parametrize("wrapped_by", ["compile", "the user"])
def test_all_ranks_skip_a_step_that_overflows_on_one(wrapped_by):
    with dtype_policy("mixed_float16"):
        model = network()
    plain = SGD(0.1) if wrapped_by == "compile" else LossScale(SGD(0.1))
    compiled(model, hvd.DistributedOptimizer(plain))
    exact = value(model(X[:1])).astype("float32")
    model.train_on_batch(X[:1], exact + (1e4 if RANK == 1 else 0.01))
    assert_same_variables(model.weights, network().weights, 0)
    model.train_on_batch(X[:1], exact + 0.01 * RANK)
    # Keras 2 counts a step that it skips.
    assert value(model.optimizer.iterations) == 1 + KERAS_2
    assert value(model.weights[-1]) != 0
    assert_same_on_all_ranks(model.weights + model.optimizer.variables)


class Halving(SGD):
    def update_step(self, gradient, *others):
        super().update_step(gradient / 2, *others)


@pytest.mark.parametrize("kind", [Adam, Halving])
def test_a_saved_model_trains_on_where_it_stopped(kind, shared_folder):
    path = shared_folder / "model.keras"
    model = compiled(network(0, hvd.SyncBatchNormalization), hvd.DistributedOptimizer(kind(0.1)))
    fit_shard(model)
    if RANK == 0:
        model.save(path)
    hvd.broadcast(0, 0)
    loaded = hvd.load_model(path, [Halving])
    fit_shard(model)
    fit_shard(loaded)
    assert_same_variables(loaded.weights, model.weights, 0)
    assert_same_variables(loaded.optimizer.variables, model.optimizer.variables, 0)
    plain = keras.saving.load_model(path, {"Halving": Halving})
    assert not hasattr(plain.optimizer, "register_local_var")


def test_sync_batch_normalization_matches_one_process():
    ours = compiled(network(0, hvd.SyncBatchNormalization), hvd.DistributedOptimizer(SGD(0.1)))
    fit_shard(ours)
    alone = compiled(network(0, keras.layers.BatchNormalization), SGD(0.1))
    fit_all(alone)
    assert_same_variables(ours.weights, alone.weights)


@pytest.mark.parametrize("masked", [False, True])
def test_sync_batch_normalization_weighs_ranks_by_their_rows(masked):
    """Rank 0 has none, and the mean is far above the spread."""
    owners = np.repeat(range(SIZE), 2 * np.arange(SIZE))
    rows, is_own = 1000 + X[: len(owners)], owners == RANK
    layer = hvd.SyncBatchNormalization(momentum=0.0)
    if masked:
        layer(rows, training=True, mask=to_tensor(is_own))
    else:
        layer(rows[is_own], training=True)
    assert_allclose(value(layer.moving_mean), rows.mean(0), rtol=1e-6)
    assert_allclose(value(layer.moving_variance), rows.var(0), rtol=1e-3)


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: hvd.DistributedOptimizer("adam"), "no optimizer of Keras"),
        (lambda: hvd.DistributedOptimizer(SGD(), op=hvd.Adasum), "op=Average or op=Sum"),
        (lambda: hvd.DistributedOptimizer(SGD(), backward_passes_per_step=0), "1 or more"),
        (lambda: hvd.SyncBatchNormalization(fused=True), "no fused form"),
    ],
)
def test_bad_arguments(call, text):
    with pytest.raises(ValueError, match=text):
        call()


@only_if(not KERAS_2)
def test_bad_arguments_of_keras_3():
    with pytest.raises(ValueError, match="not both"):
        hvd.DistributedOptimizer(SGD(gradient_accumulation_steps=2), backward_passes_per_step=2)
    with pytest.raises(ValueError, match="no legacy optimizers"):
        hvd.load_model("model.keras", legacy_opts=True)


def test_only_one_framework_is_imported():
    for other in {"tensorflow", "torch", "jax"} - {BACKEND}:
        assert other not in sys.modules
        assert f"halay.{other}" not in sys.modules
