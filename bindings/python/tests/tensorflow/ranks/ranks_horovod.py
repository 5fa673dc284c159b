"""Horovod's names."""

from importlib import import_module

import pytest

import halay._basics


@pytest.mark.parametrize(
    "name",
    [
        *("tensorflow", "tensorflow.elastic", "tensorflow.keras"),
        *("keras", "keras.callbacks", "keras.elastic"),
    ],
)
def test_each_module_has_all_that_halays_has(name):
    ours, theirs = import_module(f"halay.{name}"), import_module(f"horovod.{name}")
    assert ours.__all__
    for attribute in ours.__all__:
        assert getattr(theirs, attribute) is getattr(ours, attribute)
    if not name.endswith(("elastic", "callbacks")):
        assert set(halay._basics.__all__) < set(ours.__all__)


def test_the_modules_that_scripts_import():
    import horovod.tensorflow as hvd
    from horovod.tensorflow.keras.callbacks import MetricAverageCallback
    from horovod.tensorflow.keras.elastic import KerasState
    from horovod.tensorflow.sync_batch_norm import SyncBatchNormalization

    assert hvd.keras.callbacks.MetricAverageCallback is MetricAverageCallback
    assert hvd.keras.elastic.KerasState is KerasState
    assert hvd.SyncBatchNormalization is SyncBatchNormalization
    assert hvd.util._executing_eagerly() and hvd._executing_eagerly()
    assert hvd.compression.FP16Compressor is hvd.Compression.fp16
    assert hvd.functions.broadcast_object(hvd.mpi_ops.rank(), 1) == 1
    assert not hasattr(hvd, "barrier") and not hasattr(hvd, "synchronize")
