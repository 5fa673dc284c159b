"""The calls of halay.ps, on three ranks."""

import numpy as np
import pytest

import halay.numpy as hvd
from halay import ps

hvd.init()
RANK = hvd.rank()


def floats(*values):
    return np.array(values, np.float32)


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class Assignable:
    """Keeps the array that it is given, as a framework may."""

    def __init__(self, value):
        self.history = [value]

    def numpy(self):
        return self.history[-1]

    def assign(self, value):
        self.history.append(value)


def test_synchronous_momentum_matches_allreduce():
    random = np.random.default_rng(RANK)
    variables = [random.random(shape, np.float32) for shape in [(300, 400), (0, 2), (5,)]]
    expected = [hvd.broadcast(variable, 0) for variable in variables]
    velocities = [np.zeros_like(variable) for variable in variables]
    with ps.start(variables, 1.0, momentum=0.9, servers=2, shared=True) as worker:
        assert (worker.index, worker.workers) == (RANK, 3)
        for rate in 0.1, 0.2, 0.3:
            gradients = [random.random(variable.shape, np.float32) for variable in variables]
            worker.learning_rate = rate
            worker.step(gradients)
            for value, velocity, gradient in zip(expected, velocities, gradients):
                velocity[...] = 0.9 * velocity + hvd.allreduce(gradient)
                value -= rate * velocity
        assert worker.updates == 3
    for ours, theirs in zip(variables, expected):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


@pytest.mark.parametrize("how", [{"mode": "asynchronous"}, {"staleness": 1}])
def test_a_server_needs_no_model_and_ends_with_its_workers(how):
    weights = floats(RANK, RANK)
    role = ps.start([weights] if RANK < 2 else [], 1.0, servers=1, **how)
    if RANK == 2:
        assert role.wait() == ps.Report(updates=3, lost=[])
        return
    for _ in range(RANK + 1):
        role.push([floats(-1, -2)])
    role.finish(pull=True)
    assert weights.tolist() == [3, 6]
    with pytest.raises(ValueError, match="has finished"):
        role.pull()


def test_tensors_of_other_kinds():
    lent, assigned, scalar = floats(1, 1), Assignable(floats(RANK, 5)), np.zeros((), np.float32)
    with ps.start([OnlyDLPack(lent), assigned, scalar], 1.0) as worker:
        strided_doubles = np.arange(4.0)[::2]
        worker.step([OnlyDLPack(floats(1, 2)), strided_doubles, np.float32(3)])
    assert (lent.tolist(), scalar) == ([0, -1], -3)
    assert [value.tolist() for value in assigned.history[1:]] == [[0, 5], [0, 3]]


def test_a_refused_call_changes_nothing():
    weights = np.ones((2, 3), np.float32)
    with ps.start([weights], 1.0) as worker:
        for gradients, message in [
            ([], "0 gradients for 1 variables"),
            ([np.ones((3, 2))], r"has the shape \[3, 2\]"),
            ([None], "gradient 0 is None"),
            (["text"], "gradient 0: .* is no tensor"),
            ([weights], "gradient 0: two tensors of this call share memory"),
            (weights, "give a list"),
        ]:
            with pytest.raises(ValueError, match=message):
                worker.step(gradients)
        worker.pull()
    assert (weights == 1).all()


def test_a_bad_start_is_refused():
    good, frozen = floats(1, 2, 3), np.frombuffer(bytes(4), np.float32)
    for variables, how, message in [
        ([good, np.zeros(2)], {}, "variable 1: it is f64"),
        ([good[::2]], {}, "not contiguous"),
        ([frozen], {}, "read-only"),
        ([good, good[2:]], {}, "variable 1: two tensors of this call share memory"),
        ({"weight": good}, {}, "give a list"),
        ([good], {"mode": "async"}, "give one of"),
        ([good], {"mode": "synchronous", "staleness": 1}, "never stale"),
        ([good], {"staleness": -1}, "staleness is -1"),
        ([good], {"servers": 3}, "leave no worker"),
        ([good], {"momentum": 1}, "momentum is 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            ps.start(variables, 0.1, **how)
    with pytest.raises(hvd.HalayError, match="shape of variable 0"):
        ps.start([good[RANK:]], 0.1)
