"""Programs written from the manual of release 0.1.0, on three ranks.

Frozen: a failure means that a user's program would break, so change the package and not this.
"""

import numpy as np
import pytest

import halay
import halay.ps
import released_api


def same(found, expected, dtype=np.float32):
    assert isinstance(found, np.ndarray) and (found.dtype, found.tolist()) == (dtype, expected)


def test_names_and_signatures():
    released_api.check("halay", "halay.numpy", "halay.elastic", "halay.ps", "halay.exceptions")


def test_reductions(hvd):
    rank = hvd.rank()
    x = np.full(3, rank + 1, np.float32)
    same(hvd.allreduce(x, name="fc1"), [2] * 3)
    for op, value in (hvd.Sum, 6), (hvd.Min, 1), (hvd.Max, 3), (hvd.Product, 6):
        same(hvd.allreduce(x, op=op), [value] * 3)
    same(hvd.allreduce(x, compression=hvd.Compression.fp16, postscale_factor=2), [4] * 3)
    same(hvd.allreduce(np.array([rank == 1]), op=hvd.Sum), [True], bool)
    same(hvd.reducescatter(x), [2])
    floats, integers = hvd.grouped_allreduce([x, np.array([rank], np.int8)], op=hvd.Sum)
    same(floats, [6] * 3)
    same(integers, [3], np.int8)

    handle = hvd.allreduce_async_(x, name="in place")
    assert hvd.poll(handle) in (False, True)
    assert hvd.synchronize(handle) is x
    same(x, [2] * 3)
    shared = hvd.alloc((1, 2))
    shared += rank
    same(hvd.allreduce_(shared), [[1, 1]])


def test_exchanges(hvd):
    rank = hvd.rank()
    x = np.arange(3, dtype=np.float32) + 10 * rank
    same(hvd.broadcast(x, root_rank=1), [10, 11, 12])
    same(hvd.allgather(x[:rank]), [10, 20, 21])
    same(hvd.alltoall(x), [rank, 10 + rank, 20 + rank])
    rows, counts = hvd.alltoall(x, splits=[0, 1, 2])
    same(rows, [[], [0, 10, 20], [1, 2, 11, 12, 21, 22]][rank])
    same(counts, [rank] * 3, np.int32)
    assert hvd.broadcast_object({"rank": rank}) == {"rank": 0}
    assert hvd.allgather_object(str(rank)) == ["0", "1", "2"]


def test_process_sets_and_join(hvd):
    evens = hvd.add_process_set([0, 2])
    assert (evens.ranks, evens.included()) == ([0, 2], hvd.rank() != 1)
    if evens.included():
        same(hvd.broadcast(np.float32([hvd.rank()]), 2, process_set=evens), [2])
    assert hvd.remove_process_set(evens)
    if hvd.rank() == 1:
        same(hvd.allreduce(np.float32([3]), name="last batch"), [1])
    assert hvd.join() == 1


def test_errors(hvd):
    with pytest.raises(ValueError):
        hvd.broadcast(np.zeros(1), root_rank=3)
    with pytest.raises(halay.HalayError) as caught:
        hvd.allreduce(np.zeros(1 + hvd.rank()), name="uneven")
    assert isinstance(caught.value, RuntimeError) and caught.value.kind == "Mismatch"
    assert hvd.HorovodInternalError is halay.HalayError


def test_elastic_training(hvd):
    state = hvd.elastic.ObjectState(weights=np.float32([hvd.rank()]), step=0)

    @hvd.elastic.run
    def train(state, steps):
        while state.step < steps:
            state.weights -= hvd.allreduce(np.float32([hvd.rank()]), name="gradient")
            state.step += 1
            state.commit()
        return state.step

    assert train(state, 2) == 2
    state.weights += 100
    state.restore()
    same(state.weights, [-2])


@pytest.mark.parametrize("how", [{}, {"mode": "asynchronous"}, {"staleness": 1}])
def test_a_parameter_server(hvd, how):
    variables, updates = [np.zeros(1, np.float32)], 4 if how else 2
    role = halay.ps.start(variables, learning_rate=1.0, servers=1, **how)
    if isinstance(role, halay.ps.Server):
        assert role.wait() == halay.ps.Report(updates=updates, lost=[])
        return
    with role as worker:
        assert (worker.index, worker.workers, worker.updates) == (hvd.rank(), 2, 0)
        worker.step([np.ones(1, np.float32)])
        worker.learning_rate = 2.0
        worker.push([np.ones(1, np.float32)])
        worker.pull()
        worker.finish(pull=True)
    same(variables[0], [-1.5 * updates])
