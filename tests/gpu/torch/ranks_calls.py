"""Single calls: which streams they order, and whose memory they use."""

import threading

import emulation
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from emulation import ALLOCATIONS, HOST_COPIES, HOST_WAITS, RUNNING_NCCL_KERNELS
from replicas import RANK, SIZE, TOTAL, assert_same_weights, mine, network
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.fsdp import fully_shard

import halay.torch as hvd

PEER = 1 - RANK


@pytest.fixture(autouse=True, scope="module")
def communicators():
    """Their start runs a kernel, which a test must not hold."""
    hvd.allreduce(mine(1).cuda())
    dist.all_reduce(mine(1).cuda())


def on_gpu(*shape, **options):
    return mine(*shape, **options).cuda()


def by_horovod(tensor):
    handle = hvd.allreduce_async_(tensor, op=hvd.Sum)
    return lambda: hvd.poll(handle), lambda: hvd.synchronize(handle)


def by_work(tensor):
    work = dist.all_reduce(tensor, async_op=True)
    return work.is_completed, work.wait


def by_future(tensor):
    work = dist.all_reduce(tensor, async_op=True)
    return work.is_completed, work.get_future().wait


@pytest.mark.parametrize("start", [by_horovod, by_work, by_future])
def test_a_poll_is_false_until_the_gpu_is_done_and_holds_up_no_stream(start):
    tensor = on_gpu(3)
    emulation.hold_nccl(True)
    poll, wait = start(tensor)
    emulation.await_nccl()
    assert not poll()
    assert (on_gpu(1) + 1).item() == RANK + 2
    emulation.hold_nccl(False)
    while not poll():
        pass
    wait()
    assert tensor.tolist() == [TOTAL] * 3


@pytest.mark.parametrize("start", [by_horovod, by_work, by_future])
@pytest.mark.parametrize("is_strided", [False, True])
def test_a_wait_orders_the_stream_that_is_current_then(start, is_strided):
    tensor = on_gpu(3, 2)[:, 0] if is_strided else on_gpu(3)
    _, wait = start(tensor)
    with torch.cuda.stream(torch.cuda.Stream()):
        wait()
        assert tensor.tolist() == [TOTAL] * 3


def test_a_callback_follows_the_call_and_a_wait_follows_the_callback():
    own = torch.cuda.Stream()

    def double(done):
        assert torch.cuda.current_stream() not in (own, torch.cuda.default_stream())
        return 2 * done.value()[0]

    with torch.cuda.stream(own):
        doubled = dist.all_reduce(on_gpu(3), async_op=True).get_future().then(double)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert doubled.wait().tolist() == [2 * TOTAL] * 3


@pytest.mark.parametrize("barrier", [dist.barrier, hvd.barrier])
def test_a_barrier_waits_for_the_gpu(barrier):
    tensor = on_gpu(3)
    emulation.hold_nccl(True)
    _, wait = (by_work if barrier is dist.barrier else by_horovod)(tensor)
    emulation.await_nccl()
    release = threading.Timer(0.2, emulation.hold_nccl, [False])
    release.start()
    barrier()
    assert emulation.count(RUNNING_NCCL_KERNELS) == 0
    release.join()
    wait()


def test_outputs_of_unknown_size_come_from_the_allocator():
    rows, whole, parts = on_gpu(RANK + 1, 2), on_gpu(4), [on_gpu(rank + 1, 2) for rank in (0, 1)]

    def calls():
        gathered, shared = hvd.allgather(rows), hvd.reducescatter(whole, op=hvd.Sum)
        dealt, _ = hvd.alltoall(whole, splits=[1, 3])
        dist.all_gather(parts, rows)
        return gathered, shared, dealt

    calls()
    before = [emulation.count(which) for which in (ALLOCATIONS, HOST_WAITS, HOST_COPIES)]
    gathered, shared, dealt = calls()
    assert [emulation.count(which) for which in (ALLOCATIONS, HOST_WAITS, HOST_COPIES)] == before
    assert gathered.tolist() == torch.cat(parts).tolist() == [[1, 1], [2, 2], [2, 2]]
    assert shared.tolist() == [TOTAL] * 2
    assert dealt.tolist() == [[1, 2], [1, 1, 1, 2, 2, 2]][RANK]


def test_each_collective_gives_its_values_on_a_side_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        rows = torch.tensor([[RANK, 1.0], [2, 3]]).cuda()
        assert hvd.allreduce(rows).tolist() == [[0.5, 1], [2, 3]]
        assert hvd.broadcast(rows, 1).tolist() == [[1, 1], [2, 3]]
        assert hvd.allgather(rows).tolist() == [[0, 1], [2, 3], [1, 1], [2, 3]]
        assert hvd.reducescatter(rows, op=hvd.Sum).tolist() == [[[1, 2]], [[4, 6]]][RANK]
        assert hvd.alltoall(rows).tolist() == [[[0, 1], [1, 1]], [[2, 3], [2, 3]]][RANK]
    with pytest.raises(ValueError, match="different devices"):
        hvd.grouped_allreduce([rows, mine(2)])


def test_minimum_and_maximum_stay_on_the_gpu_and_keep_nan():
    tensor = torch.tensor([RANK, -RANK, [0.0, float("nan")][RANK]]).cuda()
    least, before = tensor.clone(), emulation.count(HOST_COPIES)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    dist.all_reduce(least, dist.ReduceOp.MIN)
    assert emulation.count(HOST_COPIES) == before
    assert str((tensor.tolist(), least.tolist())) == "([1.0, 0.0, nan], [0.0, -1.0, nan])"


def test_messages_stay_on_the_gpu_and_match_by_tag():
    def exchange(first, second, into):
        works = [dist.isend(first, PEER, tag=1), dist.isend(second, PEER, tag=2)]
        works += [dist.irecv(into[1], PEER, tag=2), dist.irecv(into[0], PEER, tag=1)]
        for work in works:
            work.wait()

    tensors = on_gpu(3), 10 * on_gpu(5), [on_gpu(3), on_gpu(5)]
    exchange(*tensors)
    before = [emulation.count(which) for which in (ALLOCATIONS, HOST_WAITS, HOST_COPIES)]
    exchange(*tensors)
    assert [emulation.count(which) for which in (ALLOCATIONS, HOST_WAITS, HOST_COPIES)] == before
    assert [tensor.tolist() for tensor in tensors[2]] == [[PEER + 1] * 3, [10 * PEER + 10] * 5]


def test_a_message_from_any_rank_and_a_batch_of_them():
    tensor, received = on_gpu(2, 2)[0 if RANK else slice(None), 0:2], on_gpu(2)
    if RANK:
        dist.send(tensor, 0)
    else:
        assert dist.recv(tensor[:, 0]) == 1 and tensor.tolist() == [[2, 1], [2, 1]]
    pair = [dist.P2POp(dist.isend, on_gpu(2), PEER), dist.P2POp(dist.irecv, received, PEER)]
    for work in dist.batch_isend_irecv(pair):
        work.wait()
    assert received.tolist() == [PEER + 1] * 2


def test_a_message_from_a_gpu_to_the_host_is_an_error_on_both_sides():
    with pytest.raises(RuntimeError, match=["GPU", "device"][RANK]):
        (dist.send(on_gpu(2), 0) if RANK else dist.recv(mine(2), 1))
    dist.barrier()


@pytest.mark.parametrize("is_async", [False, True])
def test_coalescing_with_a_device(is_async):
    tensors = [on_gpu(2), on_gpu(3)]
    with dist._coalescing_manager(device=tensors[0].device, async_ops=is_async) as manager:
        for tensor in tensors:
            dist.all_reduce(tensor)
    manager.wait()
    assert torch.cat(tensors).tolist() == [TOTAL] * 5


def test_float8_is_moved():
    small, whole = on_gpu(2, dtype=torch.float8_e4m3fn), on_gpu(2 * SIZE, dtype=torch.float8_e4m3fn)
    dist.all_gather_single(whole, small)
    dist.broadcast(small, 1)
    assert (small.float().tolist(), whole.float().tolist()) == ([2, 2], [1, 1, 2, 2])


def test_checkpoints_load_from_rank_0_and_save_in_the_background(tmp_path):
    model, folder = fully_shard(network(RANK).cuda()), [tmp_path]
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, network(7).state_dict() if RANK == 0 else {}, options=options)
    dist.broadcast_object_list(folder)
    # To copy ahead, PyTorch's own thread would open GPU 0.
    writer = checkpoint.FileSystemWriter(folder[0], per_thread_copy_ahead=0)
    checkpoint.async_save(model.state_dict(), storage_writer=writer).result()
    loaded = network()
    checkpoint.load(loaded.state_dict(), checkpoint_id=folder[0])
    assert_same_weights(loaded, network(7))
