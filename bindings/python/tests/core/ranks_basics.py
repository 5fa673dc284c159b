"""Starting, stopping and process sets, on three ranks."""

import copy
import json
import multiprocessing
import os
import pickle

import pytest

import halay.numpy
from halay import exceptions

RANK = int(os.environ.get("HALAY_RANK") or os.environ["OMPI_COMM_WORLD_RANK"])


def test_a_ranks_place(hvd):
    hvd.init()
    assert (hvd.rank(), hvd.size(), hvd.local_rank(), hvd.local_size()) == (RANK, 3, RANK, 3)
    assert (hvd.cross_rank(), hvd.cross_size(), hvd.is_homogeneous()) == (0, 1, True)
    assert [hvd.Average, hvd.Sum, hvd.Adasum, hvd.Min, hvd.Max, hvd.Product] == [0, 1, 2, 3, 4, 5]


def test_what_is_built(hvd):
    asks = [hvd.mpi_built, hvd.mpi_enabled, hvd.gloo_built, hvd.gloo_enabled, hvd.ddl_built]
    assert not any(ask() for ask in [*asks, hvd.ccl_built, hvd.rocm_built])
    assert (hvd.cuda_built(), hvd.nccl_built()) == (True, 0)
    with pytest.raises(ValueError, match="MPI"):
        hvd.mpi_threads_supported()


def test_before_init():
    hvd = halay.numpy
    assert not hvd.is_initialized()
    for ask in [hvd.rank, hvd.size, hvd.local_rank, hvd.local_size, hvd.cross_rank, hvd.cross_size]:
        with pytest.raises(ValueError, match="call init"):
            ask()
    with pytest.raises(exceptions.HorovodInternalError, match="call init"):
        hvd.allreduce(1.0)
    assert issubclass(exceptions.HorovodInternalError, RuntimeError)
    assert issubclass(exceptions.HostsUpdatedInterrupt, RuntimeError)
    assert exceptions.HostsUpdatedInterrupt(True).skip_sync


def test_a_shutdown_fails_the_others_calls(hvd):
    if hvd.rank() != 1:
        with pytest.raises(hvd.HalayError, match=r"rank \d .*shut down") as caught:
            hvd.allreduce(1.0)
        copied = pickle.loads(pickle.dumps(caught.value))
        assert (copied.kind, str(copied)) == ("PeerLeft", str(caught.value))
    hvd.shutdown()


def test_init_with_some_ranks():
    hvd, ranks = halay.numpy, [[0, 2], [1], [0, 2]][RANK]
    hvd.init(ranks)
    assert (hvd.rank(), hvd.size(), hvd.local_size()) == (ranks.index(RANK), len(ranks), len(ranks))
    assert hvd.allgather([RANK]).tolist() == ranks
    assert hvd.broadcast(RANK, hvd.size() - 1) == ranks[-1]
    hvd.shutdown()


def test_sets_given_to_init():
    hvd = halay.numpy
    ends = hvd.ProcessSet([2, 0])
    assert (ends.ranks, ends.process_set_id, ends.size(), ends.rank()) == ([0, 2], None, None, None)
    hvd.init(process_sets=[hvd.global_process_set, ends])
    assert (hvd.global_process_set.process_set_id, hvd.global_process_set.ranks) == (0, [0, 1, 2])
    assert (ends.process_set_id, ends.size(), ends.included()) == (1, 2, RANK != 1)
    if ends.included():
        assert ends.rank() == RANK // 2
        assert hvd.broadcast(RANK, 2, process_set=ends) == 2
        assert hvd.allreduce(RANK, op=hvd.Sum, process_set=ends) == 2
        with pytest.raises(ValueError, match="root_rank is 1"):
            hvd.broadcast(RANK, 1, process_set=ends)
    else:
        for call in [ends.rank, lambda: hvd.barrier(ends)]:
            with pytest.raises(ValueError, match="rank 1 is not a member"):
                call()
    # The members' extra calls have not put the unnamed ones out of step.
    assert hvd.allreduce(1, op=hvd.Sum) == 3
    assert copy.deepcopy(ends) is ends
    assert pickle.loads(pickle.dumps(hvd.global_process_set)) is hvd.global_process_set
    hvd.shutdown()
    assert ends.process_set_id is None


def test_sets_come_and_go(hvd):
    first, second = hvd.add_process_set([0, 1]), hvd.add_process_set(hvd.ProcessSet([1, 2]))
    assert (first.process_set_id, second.process_set_id) == (1, 2)
    for ranks, reason in [([1, 0], "already"), ([0, 3], "no process set"), ([RANK], "on rank 1")]:
        with pytest.raises(ValueError, match=reason):
            hvd.add_process_set(ranks)
    assert [hvd.remove_process_set(s) for s in (first, first, hvd.global_process_set)] == [
        True,
        False,
        False,
    ]
    with pytest.raises(ValueError, match="not registered"):
        hvd.barrier(first)
    assert hvd.add_process_set([2]).process_set_id == 1


def test_the_timeline(hvd, tmp_path):
    path = tmp_path / "trace.json"
    hvd.start_timeline(path, mark_cycles=True)
    hvd.allreduce(1.0, name="traced")
    hvd.barrier()
    hvd.stop_timeline()
    if RANK == 0:
        assert "allreduce.traced" in json.dumps(json.loads(path.read_text()))


def test_a_forked_child_is_refused_and_harms_nothing(hvd):
    def call():
        assert hvd.rank() == RANK
        with pytest.raises(ValueError, match="fork"):
            hvd.allreduce(1.0, name="forked")
        hvd.shutdown()

    child = multiprocessing.get_context("fork").Process(target=call)
    child.start()
    child.join()
    assert child.exitcode == 0
    assert hvd.allreduce(1, op=hvd.Sum) == 3


def test_a_state_in_a_job_of_fixed_size(hvd):
    state = hvd.elastic.ObjectState(epoch=RANK, seen=[])

    @hvd.elastic.run
    def train(state, step):
        assert state.epoch == 0
        state.epoch += step
        state.commit()
        state.epoch += step
        state.seen.append("lost")
        state.restore()
        return state.epoch, state.seen

    assert train(state, 5) == (5, [])
