"""What halay.torch refuses, and with which exception. After each, the job goes on."""

import pytest
import torch
from replicas import RANK, SIZE, assert_values, mine, process_set

import halay.torch as hvd

ODD = RANK == 1


@pytest.fixture(autouse=True)
def the_job_stays_usable():
    yield
    assert_values(hvd.allreduce(mine(1), name="after"), 2)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: hvd.allreduce(mine(1), average=True, op=hvd.Sum), "both average and op"),
        (lambda: hvd.allreduce([1.0]), "expected a tensor"),
        (lambda: hvd.allreduce(mine(1, dtype=torch.complex64)), "not supported"),
        (lambda: hvd.allreduce(mine(1, dtype=torch.bool)), "cannot be averaged"),
        (lambda: hvd.allreduce(mine(1).to_sparse()), "sparse_allreduce_async"),
        (lambda: hvd.sparse_allreduce_async(mine(1), "dense", hvd.Sum), "sparse COO"),
        (lambda: hvd.sparse_allreduce_async(mine(1).to_sparse(), "max", hvd.Max), "Sum or"),
        (lambda: hvd.allreduce(mine(1), process_set=hvd.ProcessSet([0])), "not registered"),
        (lambda: hvd.broadcast(mine(1), SIZE), "root_rank is 3"),
        (lambda: hvd.alltoall(mine(SIZE), torch.ones(SIZE)), "splits"),
        (lambda: hvd.alltoall(mine(SIZE), [1, 1]), "split"),
        (lambda: hvd.alltoall(mine(SIZE), [2, 1, 1]), "split"),
        (lambda: hvd.alltoall(mine(SIZE + 1)), "rows"),
        (lambda: hvd.reducescatter(mine()), "scalar"),
    ],
)
def test_bad_arguments_are_value_errors(call, words):
    with pytest.raises(ValueError, match=words):
        call()


def test_a_name_in_flight_is_a_value_error():
    if RANK == 0:
        handle = hvd.allreduce_async(mine(1), name="twice")
        with pytest.raises(ValueError, match="twice"):
            hvd.allreduce_async(mine(1), name="twice")
    hvd.barrier()
    assert_values(hvd.synchronize(handle) if RANK == 0 else hvd.allreduce(mine(1), name="twice"), 2)


def test_a_caller_or_root_outside_the_set_is_a_value_error():
    words = "not a member" if ODD else "root_rank is 1"
    with process_set([0, 2]) as pair, pytest.raises(ValueError, match=words):
        hvd.broadcast(mine(1), 1, process_set=pair)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: hvd.reducescatter(mine(SIZE), op=hvd.Max), "Sum or Average"),
        (lambda: hvd.allgather(mine()), "scalar"),
        (lambda: hvd.alltoall(mine()), "scalar"),
    ],
)
def test_some_bad_arguments_are_internal_errors(call, words):
    with pytest.raises(hvd.HorovodInternalError, match=words):
        call()


@pytest.mark.parametrize(
    ("start", "words"),
    [
        (lambda: hvd.allreduce_async(mine(1).double() if ODD else mine(1)), ["f32", "f64"]),
        (lambda: hvd.allreduce_async(mine(3, 2) if ODD else mine(2, 3)), ["[3, 2]", "[2, 3]"]),
        (lambda: hvd.broadcast_async(mine(1 + ODD), 0), ["1 on", "2 on"]),
        (lambda: hvd.reducescatter_async(mine(3 + ODD)), ["3 on", "4 on"]),
        (lambda: hvd.allreduce_async(mine(1), prescale_factor=7.0 if ODD else 5.0), ["7", "5"]),
        (lambda: hvd.allreduce_async(mine(1), op=hvd.Max if ODD else hvd.Sum), ["max", "sum"]),
        (lambda: hvd.allgather_async(mine(1, 5 + ODD)), ["5]", "6]"]),
        (lambda: hvd.alltoall_async(mine(3, 1) if ODD else mine(3)), ["shape"]),
        (lambda: hvd.broadcast_async(mine(1), 2 * ODD), ["root"]),
    ],
)
def test_a_mismatch_fails_every_rank_when_it_waits(start, words):
    handle = start()
    with pytest.raises(hvd.HorovodInternalError, match=r"^Mismatched.*rank 1") as caught:
        hvd.synchronize(handle)
    assert all(word in str(caught.value) for word in words), caught.value


def test_sparse_tensors_of_different_shapes_are_a_mismatch():
    wait = hvd.sparse_allreduce_async(mine(2 + ODD).to_sparse(), "unlike", hvd.Sum)
    with pytest.raises(hvd.HorovodInternalError, match=r"^Mismatched"):
        wait()


@pytest.mark.parametrize(
    "call", [hvd.allgather, hvd.alltoall, hvd.reducescatter, lambda t: hvd.broadcast(t, 0)]
)
def test_only_allreduce_goes_on_during_a_join(call):
    if not ODD:
        with pytest.raises(hvd.HorovodInternalError, match="join"):
            call(mine(SIZE))
    hvd.join()
