"""Misuse that must give neither a wrong result nor a leak, on three ranks."""

import contextlib
import multiprocessing
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest


@pytest.fixture
def doomed(hvd):
    """A world that the test fails."""
    yield hvd
    hvd.shutdown()


def test_an_array_twice_in_a_call_that_writes_is_refused(hvd):
    array = np.ones(8)
    with pytest.raises(ValueError, match="tied weight"):
        hvd.grouped_allreduce_([array, array[7:]])
    assert np.all(np.array(hvd.grouped_allreduce([array, array], op=hvd.Sum)) == 3)
    assert np.all(np.array(hvd.grouped_allreduce_([array[:4], array[4:]], op=hvd.Sum)) == 3)


def test_views_that_share_no_element_may_be_in_flight_together(hvd):
    array = np.ones((4, 2))
    for handle in [hvd.allreduce_async_(column, op=hvd.Sum) for column in array.T]:
        hvd.synchronize(handle)
    assert np.all(array == 3)


@pytest.mark.parametrize("view", [np.s_[:], np.s_[::2], np.s_[::-1]])
def test_an_array_that_a_call_has_cannot_be_written_by_another(hvd, view):
    array = np.ones(8)
    handle = hvd.allreduce_async(array[view], name="first", op=hvd.Sum)
    with pytest.raises(ValueError, match="shares memory"):
        hvd.broadcast_(array[6:], 0)
    assert np.all(hvd.synchronize(handle) == 3)
    hvd.broadcast_(array[6:], 0)


def test_an_array_cannot_be_resized_in_flight(hvd):
    array = np.ones(8)
    handle = hvd.allreduce_async_(array[2:], op=hvd.Sum)
    with pytest.raises(ValueError, match="resize"):
        array.resize(1 << 20, refcheck=False)
    assert np.all(hvd.synchronize(handle) == 3)
    array.resize(1 << 20, refcheck=False)


def test_a_forked_child_cannot_change_its_parents_shared_buffer(hvd):
    array = hvd.alloc(1 << 16)
    array[:] = 1

    def write():
        array[::2] += 1
        assert array[:2].tolist() == [2, 1]

    child = multiprocessing.get_context("fork").Process(target=write)
    child.start()
    child.join()
    assert child.exitcode == 0
    assert np.all(hvd.allreduce_(array, op=hvd.Sum) == 3)


def test_a_group_with_one_bad_type_leaves_all_its_arrays_alone(hvd):
    floats = np.ones(4)
    for other, op, fix in [(bool, hvd.Average, "op=Sum"), (int, hvd.Adasum, "use a sum")]:
        with pytest.raises(ValueError, match=fix):
            hvd.grouped_allreduce_([floats, np.ones(4, other)], op=op, prescale_factor=2)
    assert np.all(hvd.allreduce_(floats, op=hvd.Sum) == 3)


def test_a_dropped_handle_frees_its_arrays(hvd):
    arrays = [np.ones(100) for _ in range(20)]
    watches = list(map(weakref.ref, arrays))
    while arrays:
        hvd.allreduce_async(arrays.pop())
    hvd.barrier()
    hvd.shutdown()
    assert not any(watch() is not None for watch in watches)


def test_a_handles_number_is_not_taken_for_a_spent_handle(hvd):
    handle = hvd.allreduce_async(1.0)
    with pytest.raises(ValueError, match="not a handle"):
        hvd.synchronize(handle + 0)
    assert hvd.synchronize(handle) == 1


def test_a_refused_call_that_no_other_rank_makes_uses_no_number(hvd):
    if hvd.rank() == 0:
        with pytest.raises(ValueError, match="not supported"):
            hvd.allreduce(np.array([None]))
    handles = [hvd.allreduce_async(value, op=hvd.Sum) for value in (1, 10, 100)]
    assert list(map(hvd.synchronize, handles)) == [3, 30, 300]


def test_ranks_may_make_one_call_in_different_places(hvd):
    if hvd.rank() == 0:
        assert hvd.broadcast(7, 0) == 7
    else:
        assert hvd.broadcast(0, 0) == 7


@pytest.mark.parametrize("then", ["allreduce", "allgather"])
def test_going_on_from_a_call_that_the_others_are_in_fails_the_job(doomed, then):
    with pytest.raises(doomed.HalayError, match=r"rank 1 .* went on after") as caught:
        with contextlib.suppress(ValueError):
            doomed.allreduce([None if doomed.rank() == 1 else 1.0])
        getattr(doomed, then)([10.0])
    assert (caught.value.kind, caught.value.rank) == ("Mismatch", 1)
    with pytest.raises(doomed.HalayError, match="went on after"):
        doomed.allreduce([100.0])


def test_a_named_group_with_a_type_that_others_lack_fails_the_job(doomed):
    arrays = [np.ones(1), np.ones(1, int)]
    for group in [arrays[: 1 + doomed.rank()], arrays]:
        with pytest.raises(doomed.HalayError, match="number of element types: 1 on rank 0"):
            doomed.grouped_allreduce(group, name="mixed")


def test_ranks_in_different_collectives_get_an_error(hvd):
    with pytest.raises(hvd.HalayError, match="disagree on the collective"):
        (hvd.allgather if hvd.rank() else hvd.allreduce)([1.0])


def test_threads_that_take_their_turns_in_different_orders_fail_the_job(doomed):
    turns, errors = [threading.Event() for _ in range(3)], []

    def reduce(value, turn):
        turns[turn].wait()
        try:
            doomed.allreduce(value)
        except doomed.HalayError as error:
            errors.append(str(error))
        turns[turn + 1].set()

    order = [1, 0] if doomed.rank() else [0, 1]
    threads = [threading.Thread(target=reduce, args=pair) for pair in zip([1.0, 100.0], order)]
    for thread in threads:
        thread.start()
    turns[0].set()
    for thread in threads:
        thread.join()
    assert len(errors) == 2 and all("different threads" in error for error in errors), errors


def test_unnamed_calls_may_pass_from_one_thread_to_the_next(hvd):
    assert hvd.allreduce(1, op=hvd.Sum) == 3
    with ThreadPoolExecutor(3) as pool:
        # Ranks have unlike numbers of threads in the pool.
        meeting = threading.Barrier(hvd.rank() + 1)
        list(pool.map(lambda _: meeting.wait(), range(hvd.rank() + 1)))
        for value in range(20):
            assert pool.submit(hvd.allreduce, value, op=hvd.Sum).result() == 3 * value


def test_a_join_covers_every_set(hvd):
    pair = hvd.add_process_set([0, 1])
    if hvd.rank() == 0:
        assert hvd.allreduce(1.0, process_set=pair) == 0.5
    assert hvd.join() == 0
    if pair.included():
        assert hvd.allreduce(1.0, process_set=pair) == 1
