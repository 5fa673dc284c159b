"""Options of `compile`, `fit` and optimizers, on any Keras.

With each, all ranks end as one process with the combined batches does, or all raise one error.
"""

import functools
from dataclasses import dataclass, field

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
    value,
)
from numpy.testing import assert_allclose

import halay.keras as hvd

SGD, Adam, AdamW = keras.optimizers.SGD, keras.optimizers.Adam, keras.optimizers.AdamW
Broadcast = hvd.callbacks.BroadcastGlobalVariablesCallback
own = keras.callbacks
WEIGHTS = np.linspace(0.5, 2, len(X), dtype="float32")


@dataclass
class Rows:
    """The part of the data that a process has."""

    first: int
    stride: int
    batch: int

    def __call__(self, array):
        return array[self.first :: self.stride]

    def arrays(self, y=Y, **options):
        return {"x": self(X), "y": self(y), "batch_size": self.batch, **options}

    def of_unknown_length(self, batches=STEPS):
        starts = range(0, batches * self.batch, self.batch)
        pairs = [(self(X)[n : n + self.batch], self(Y)[n : n + self.batch]) for n in starts]
        return {"x": (pair for pair in pairs)}


OURS, ALL = Rows(RANK, SIZE, BATCH), Rows(0, 1, BATCH * SIZE)


@dataclass
class Case:
    optimizer: object = lambda: SGD(0.1, 0.9)
    model: object = network
    compile: dict = field(default_factory=dict)
    fit: object = Rows.arrays
    callbacks: object = list
    distributed: dict = field(default_factory=dict)
    alone: dict = field(default_factory=dict)
    """What the one process has instead."""
    tolerance: float = 1e-5

    def train(self, rows, seed, optimizer, *callbacks, **compile):
        model = compiled(self.model(seed), optimizer, **{**self.compile, **compile})
        options = {"shuffle": False, "verbose": 0, **self.fit(rows)}
        model.fit(callbacks=[*callbacks, *self.callbacks()], **options)
        return model


def unbuilt(seed):
    """Its weights are drawn when it first sees data, except on rank 0."""
    model = keras.Sequential([keras.layers.Dense(1, kernel_initializer=_uniform(seed))])
    if seed == 0:
        model.build((None, 3))
    return model


def _uniform(seed):
    return keras.initializers.RandomUniform(-1, 1, seed)


mixed = dtype_policy("mixed_float16")(network)


class Taped(keras.Sequential):
    """It has a step of its own, which leaves the gradients to a distributed tape."""

    def train_step(self, data):
        import tensorflow as tf

        from halay.tensorflow import DistributedGradientTape

        with DistributedGradientTape(tf.GradientTape()) as tape:
            loss = self.compute_loss(y=data[1], y_pred=self(data[0]))
        weights = self.trainable_weights
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
        return {"loss": loss}


def decaying():
    return keras.optimizers.schedules.ExponentialDecay(0.1, 2, 0.5)


def decaying_by_updates():
    """What `decaying` gives to updates that come with passes 1 and 3."""
    return keras.optimizers.schedules.ExponentialDecay(0.1 * 0.5**0.5, 1, 0.5)


def two_optimizers():
    choice = keras.optimizers.OptimizerMap(SGD(0.1, 0.9), {".*bias": Adam(0.1, clipnorm=0.5)})
    return keras.optimizers.MultiOptimizer(choice)


def plateau_on_one_rank(rows):
    """The mean of `val_loss` falls in each epoch. That of the last rank rises."""
    last = np.arange(len(X))[:, None] % SIZE == SIZE - 1
    start = value(network()(X))
    targets = np.where(last, start, start + 20 * (Y - start)).astype("float32")
    return rows.arrays(epochs=3, validation_data=(rows(X), rows(targets)))


def nan_on_one_rank(rows):
    y = Y.copy()
    y[BATCH * SIZE + 1] = np.nan
    return rows.arrays(y, epochs=2)


EAGER = {"run_eagerly": True}
# Clipping and Adam are not linear, so they show that gradients are combined first.
CASES = {
    "clipnorm, sample_weight, loss_weights and weighted_metrics": Case(
        lambda: Adam(0.1, clipnorm=0.5),
        compile={"loss_weights": [0.5], "weighted_metrics": ["mae"]},
        fit=lambda rows: rows.arrays(sample_weight=rows(WEIGHTS)),
    ),
    "run_eagerly, clipvalue, class_weight and loss_scale_factor": Case(
        lambda: SGD(0.1, 0.9, clipvalue=0.2, **({} if KERAS_2 else {"loss_scale_factor": 64.0})),
        compile=EAGER,
        fit=lambda rows: rows.arrays((Y > 0).astype("float32"), class_weight={0: 1.0, 1: 3.0}),
    ),
    "steps_per_execution, unknown length, global_clipnorm, weight_decay and a schedule": Case(
        lambda: AdamW(decaying(), weight_decay=0.1, global_clipnorm=0.5),
        compile={"steps_per_execution": 3},
        # Keras 2 must be told the length.
        fit=lambda rows: {
            **rows.of_unknown_length(),
            "steps_per_epoch": STEPS if KERAS_2 else None,
        },
    ),
    "initial_epoch, steps_per_epoch, validation_steps and LearningRateScheduler": Case(
        compile=EAGER,
        fit=lambda rows: rows.arrays(
            initial_epoch=2,
            epochs=4,
            steps_per_epoch=2,
            validation_data=(X[: 4 + rows.first], Y[: 4 + rows.first]),
            validation_steps=1,
        ),
        callbacks=lambda: [own.LearningRateScheduler(lambda epoch: 0.1 / epoch)],
    ),
    "shuffle": Case(
        compile=EAGER,
        fit=lambda rows: rows.arrays(shuffle=True, epochs=2, batch_size=rows.batch * STEPS),
    ),
    "backward_passes_per_step with Adam, use_ema and a schedule": Case(
        lambda: Adam(decaying(), use_ema=True, ema_momentum=0.5),
        distributed={"backward_passes_per_step": 2, "average_aggregated_gradients": True},
        alone={
            "optimizer": lambda: Adam(decaying_by_updates(), use_ema=True, ema_momentum=0.5),
            "fit": lambda rows: rows.arrays(batch_size=2 * rows.batch),
        },
    ),
    "a model that only rank 0 has built": Case(model=unbuilt, compile={"steps_per_execution": 2}),
    "such a model, with run_eagerly": Case(model=unbuilt, compile=EAGER),
    "auto_scale_loss and SyncBatchNormalization": Case(
        lambda: SGD(0.01, 0.9),
        lambda seed: mixed(seed, hvd.SyncBatchNormalization),
        {"loss_weights": [0.01]},
        alone={"model": lambda seed: mixed(seed, keras.layers.BatchNormalization)},
        tolerance=1e-4,
    ),
    "a LossScaleOptimizer whose scale grows": Case(
        lambda: LossScale(Adam(0.1, clipnorm=0.5), initial_scale=4.0, dynamic_growth_steps=2),
        compile=EAGER,
    ),
    "ReduceLROnPlateau and EarlyStopping": Case(
        lambda: SGD(0.02),
        compile=EAGER,
        fit=plateau_on_one_rank,
        callbacks=lambda: [
            own.ReduceLROnPlateau(patience=1),
            own.EarlyStopping(restore_best_weights=True),
        ],
    ),
    "TerminateOnNaN": Case(
        compile=EAGER, fit=nan_on_one_rank, callbacks=lambda: [own.TerminateOnNaN()]
    ),
}
if KERAS_2:
    legacy = keras.optimizers.legacy
    CASES["a legacy optimizer with clipnorm and decay"] = Case(
        lambda: legacy.Nadam(0.1, clipnorm=0.5, decay=0.1)
    )
    CASES["a legacy optimizer with loss scaling, passes and a schedule"] = Case(
        lambda: LossScale(legacy.Adam(decaying()), initial_scale=4.0),
        distributed={"backward_passes_per_step": 2, "average_aggregated_gradients": True},
        alone={
            "optimizer": lambda: legacy.Adam(decaying_by_updates()),
            "fit": lambda rows: rows.arrays(batch_size=2 * rows.batch),
        },
    )
else:
    CASES["gradient_accumulation_steps, use_ema, SwapEMAWeights and validation_split"] = Case(
        lambda: Adam(0.1, gradient_accumulation_steps=2, use_ema=True, ema_overwrite_frequency=3),
        fit=lambda rows: rows.arrays(epochs=3, validation_split=0.25, validation_freq=2),
        callbacks=lambda: [own.SwapEMAWeights(True)],
    )
    CASES["a MultiOptimizer"] = Case(two_optimizers, compile=EAGER)


def state(model):
    variables = model.optimizer.variables
    return list(variables() if callable(variables) else variables)


def assert_like(ours, alone, tolerance=1e-5):
    assert_same_variables(ours.weights, alone.weights, tolerance)
    assert_same_on_all_ranks(ours.weights + state(ours))


@pytest.mark.parametrize("name", CASES)
def test_ranks_end_as_one_process_does(name):
    case = CASES[name]
    optimizer = hvd.DistributedOptimizer(case.optimizer(), **case.distributed)
    ours = case.train(OURS, RANK, optimizer, Broadcast(0))
    single = Case(**{**vars(case), **case.alone})
    # In eager execution, Keras 2 takes one step at a time.
    how = {**EAGER, "steps_per_execution": 1} if KERAS_2 else EAGER
    alone = single.train(ALL, 0, single.optimizer(), **how)
    assert_like(ours, alone, case.tolerance)
    assert ours.history.epoch == alone.history.epoch
    if not case.distributed:
        assert_same_variables(state(ours), state(alone), case.tolerance)


@only_if(BACKEND == "tensorflow")  # The tape is TensorFlow's.
def test_a_step_with_a_tape_has_one_learning_rate():
    def train(rows, model):
        callbacks = [Broadcast(0)] * (rows is OURS) + [own.ReduceLROnPlateau(patience=1)]
        options = plateau_on_one_rank(rows)
        compiled(model, SGD(0.02)).fit(shuffle=False, verbose=0, callbacks=callbacks, **options)
        return model

    layers = network(RANK).layers
    assert_like(train(OURS, Taped([keras.Input((3,)), *layers])), train(ALL, network()))


@only_if(BACKEND == "torch")  # TensorFlow refuses it, and on JAX it is the default.
def test_jit_compile(monkeypatch):
    import torch

    # Dynamo is what meets Halay. Generating C++ behind it would take minutes.
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    ours = compiled(network(RANK), hvd.DistributedOptimizer(SGD(0.1)), jit_compile=True)
    fit_shard(ours, Broadcast(0))
    alone = compiled(network(), SGD(0.1))
    fit_all(alone)
    assert_like(ours, alone)


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_resuming_from_one_ranks_file_is_like_never_stopping(policy, tmp_path):
    def fresh(seed):
        optimizer = hvd.DistributedOptimizer(Adam(0.1))
        return compiled(network(seed), optimizer, steps_per_execution=2, loss_weights=[0.01])

    with dtype_policy(policy):
        unbroken = fresh(0)
        fit_shard(unbroken)
        unbroken.save(tmp_path / "last.keras")
        resumed = hvd.load_model(tmp_path / "last.keras") if RANK == 0 else fresh(RANK)
    fit_shard(resumed, Broadcast(0))
    fit_shard(unbroken)
    assert value(resumed.optimizer.iterations) == 2 * STEPS
    assert_like(resumed, unbroken, 0)


def distributed(optimizer=None, seed=0, **options):
    optimizer = hvd.DistributedOptimizer(optimizer or SGD(0.1, 0.9), **options)
    return compiled(network(seed), optimizer, **EAGER)


def test_all_ranks_resume_from_the_backup_of_one(tmp_path):
    def interrupt(epoch, logs):
        if epoch == 1:
            raise InterruptedError

    def fit(model, *more):
        backup = [own.BackupAndRestore(str(tmp_path))] if RANK == 0 else []
        return fit_shard(model, Broadcast(0), *backup, *more, epochs=2)

    with pytest.raises(InterruptedError):
        fit(distributed(seed=RANK), own.LambdaCallback(on_epoch_begin=interrupt))
    resumed, alone = distributed(seed=RANK + 1), compiled(network(), SGD(0.1, 0.9), **EAGER)
    assert fit(resumed).epoch == [1]
    fit_all(alone, epochs=2)
    assert_like(resumed, alone)


def test_the_best_model_is_chosen_by_the_metrics_of_all_ranks(tmp_path):
    best = hvd.callbacks.BestModelCheckpoint(filepath=tmp_path / "best.keras")
    options = {"shuffle": False, "verbose": 0}
    callbacks = [best] if RANK == SIZE - 1 else []
    ours = distributed(SGD(0.02)).fit(callbacks=callbacks, **options, **plateau_on_one_rank(OURS))
    alone = compiled(network(), SGD(0.02), **EAGER).fit(**options, **plateau_on_one_rank(ALL))
    assert_allclose(ours.history["val_loss"], alone.history["val_loss"], rtol=1e-5)
    assert not callbacks or best.best == ours.history["val_loss"][-1]


def test_a_callback_list_that_stops_one_rank_stops_all():
    model = distributed()

    def stop(epoch, logs):
        model.stop_training = RANK == 1

    stopper = own.LambdaCallback(on_epoch_end=stop)
    callbacks = own.CallbackList([stopper], add_history=True, model=model)
    model.fit(callbacks=callbacks, **OURS.arrays(epochs=3))
    assert value(model.optimizer.iterations) == STEPS
    assert callbacks.callbacks == [stopper, model.history]


def on_rank_0(callback):
    return [callback] if RANK == 0 else []


def without_decay_on_rank_0():
    optimizer = AdamW()
    optimizer.exclude_from_weight_decay(var_names=on_rank_0("bias"))
    return distributed(optimizer)


def with_a_local_layer(optimizer):
    model = network()
    optimizer = hvd.PartialDistributedOptimizer(optimizer, local_layers=model.layers[0])
    return compiled(model, optimizer, **EAGER)


def with_unequal_momentum():
    model = distributed()
    model.optimizer.build(model.trainable_weights)
    model.optimizer.momentums[1].assign(np.full(4, RANK, "float32"))
    return model


def in_shared(folder, callback):
    return fit_shard(distributed(), callback(str(folder / "model.keras")))


FEWER = STEPS - (RANK == 1)
REFUSED = {
    "kernel differs between ranks 0 and 1; give fit a Broadcast": lambda _: fit_shard(
        distributed(seed=RANK)
    ),
    "(bias_momentum|m/.*bias) differs": lambda _: fit_shard(with_unequal_momentum()),
    "before batch 4 on rank 0, at the end of epoch 1 on rank 1": lambda _: fit_shard(
        distributed(), hvd.callbacks.MetricAverageCallback(), steps_per_epoch=FEWER
    ),
    "before batch 4 on rank 0, .* as many batches": lambda _: distributed().fit(
        verbose=0, shuffle=False, **OURS.of_unknown_length(FEWER)
    ),
    "start of epoch 2 of 2 on rank 0, at the start of epoch 1": lambda _: fit_shard(
        distributed(), Broadcast(0), epochs=2, initial_epoch=int(RANK == 0)
    ),
    "on the learning rate": lambda _: fit_shard(
        distributed(),
        *on_rank_0(own.LearningRateScheduler(lambda epoch: 0.1 / (epoch + 1))),
        epochs=2,
    ),
    "SGD's clipnorm: 1.0 on rank 0, None on rank 1": lambda _: fit_shard(
        distributed(SGD(clipnorm=None if RANK else 1.0)), Broadcast(0)
    ),
    "backward_passes_per_step: 1 on rank 0, 2 on rank 1": lambda _: fit_shard(
        distributed(backward_passes_per_step=2 if RANK else 1), Broadcast(0)
    ),
    "exclude_from_weight_decay": lambda _: fit_shard(without_decay_on_rank_0(), Broadcast(0)),
    "on the optimizer: .'LossScaleOptimizer": lambda _: fit_shard(
        distributed(SGD() if RANK else LossScale(SGD()))
    ),
    "root_rank": lambda _: fit_shard(distributed(), *on_rank_0(Broadcast(0))),
    "restore_best_weights": lambda _: fit_shard(
        distributed(), *on_rank_0(own.EarlyStopping("loss", restore_best_weights=True))
    ),
    "global_clipnorm would": lambda _: fit_shard(with_a_local_layer(SGD(global_clipnorm=1.0))),
    "ranks 0 and 1 would both write": lambda folder: in_shared(folder, own.ModelCheckpoint),
    "would both write .*; give the callback": lambda folder: in_shared(
        folder, own.BackupAndRestore
    ),
}
if not KERAS_2:
    REFUSED["MultiOptimizer takes no"] = lambda _: distributed(
        two_optimizers(), backward_passes_per_step=2
    )


@pytest.mark.filterwarnings("ignore:Your input ran out")
@pytest.mark.parametrize("text", REFUSED)
def test_what_would_go_wrong_is_refused_on_all_ranks(text, shared_folder):
    with pytest.raises(ValueError, match=text):
        REFUSED[text](shared_folder)


def test_one_step_may_start_from_unequal_weights_but_not_a_second():
    model = distributed(seed=RANK)
    fit_shard(model, steps_per_epoch=1)
    assert value(model.optimizer.iterations) == 1
    with pytest.raises(ValueError, match="differs between ranks"):
        fit_shard(model, steps_per_epoch=1)


@only_if(BACKEND == "tensorflow")  # Elsewhere, fit builds every model.
def test_weights_that_only_a_step_can_make_must_come_out_equal():
    model = compiled(Taped(unbuilt(RANK + 1).layers), SGD(), **EAGER)
    with pytest.raises(ValueError, match=r"first step made it, so call model\.build"):
        fit_shard(model, Broadcast(0))


@only_if(BACKEND == "jax")  # Only there does a step use up its variables.
def test_elastic_training_sees_the_failure_behind_that_of_tidying_up():
    from halay.jax._primitive import wait_for_calls

    optimizer = hvd.DistributedOptimizer(SGD(use_ema=True), op=hvd.Sum if RANK else hvd.Average)
    model = compiled(network(), optimizer)
    with pytest.raises((RuntimeError, ValueError)) as caught:
        hvd.elastic.run(lambda state: fit_shard(model))(hvd.elastic.ObjectState())
    wait_for_calls()
    assert "disagree" in str(caught.value.__cause__ or caught.value)
