"""The back end of torch.distributed, on 3 ranks under `halay run`."""

import os
import socket
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from replicas import (
    RANK,
    RANKS,
    SIZE,
    TOTAL,
    alone,
    assert_same_weights,
    assert_values,
    mine,
    network,
    noise,
    train,
)
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD
from torch.testing import assert_close

import halay

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
NEXT, PREVIOUS = (RANK + 1) % SIZE, (RANK - 1) % SIZE


@pytest.fixture(autouse=True, scope="module")
def group():
    dist.init_process_group("halay")
    yield
    dist.destroy_process_group()


def test_it_knows_its_place():
    assert (dist.get_backend(), dist.get_rank(), dist.get_world_size()) == ("halay", RANK, SIZE)


@pytest.mark.parametrize(
    ("op", "expected"),
    {"SUM": 6, "AVG": 2, "MIN": 1, "MAX": 3, "PRODUCT": 6, "BAND": 0, "BOR": 3, "BXOR": 0}.items(),
)
def test_reductions(op, expected):
    op = getattr(dist.ReduceOp, op)
    everywhere, on_root, share = mine(2, 2).int().t(), mine(2).int(), torch.empty(2).int()
    dist.all_reduce(everywhere, op)
    dist.reduce(on_root, 1, op)
    dist.reduce_scatter_tensor(share, mine(2 * SIZE).int(), op)
    assert_values(everywhere, expected)
    assert_values(on_root, expected if RANK == 1 else RANK + 1)
    assert_values(share, expected)


@pytest.mark.parametrize("lengths", [(2, 2, 2), (1, 0, 3)])
def test_collectives_on_lists(lengths):
    parts = [noise(rank, length) for rank, length in zip(RANKS, lengths)]
    gathered, at_root = ([torch.empty_like(part) for part in parts] for _ in range(2))
    scattered, summed = torch.empty_like(parts[RANK]), torch.empty_like(parts[RANK])
    dealt = [torch.empty_like(parts[RANK]) for _ in RANKS]
    dist.all_gather(gathered, parts[RANK])
    dist.gather(parts[RANK], at_root if RANK == 2 else None, 2)
    dist.scatter(scattered, parts if RANK == 1 else None, 1)
    dist.reduce_scatter(summed, parts)
    dist.all_to_all(dealt, [part * RANK for part in parts])
    assert_close(gathered, parts)
    assert_close(at_root if RANK == 2 else parts, parts)
    assert_close([scattered, summed], [parts[RANK], SIZE * parts[RANK]])
    assert_close(dealt, [parts[RANK] * rank for rank in RANKS])


def test_collectives_on_single_tensors():
    stacked, even, uneven, sent = torch.empty(SIZE * 2), torch.empty(SIZE), mine(3 * RANK), mine(2)
    dist.all_gather_into_tensor(stacked, mine(2))
    dist.all_to_all_single(even, mine(SIZE))
    dist.all_to_all_single(uneven, mine(3), [RANK] * SIZE, [0, 1, 2])
    dist.broadcast(sent, 2)
    assert (stacked.tolist(), even.tolist()) == ([1, 1, 2, 2, 3, 3], [1, 2, 3])
    assert_close(uneven, even.repeat_interleave(RANK))
    assert_values(sent, 3)


def test_objects():
    gathered, sent = [None] * SIZE, [{"from": RANK}]
    dist.all_gather_object(gathered, "x" * RANK)
    dist.broadcast_object_list(sent, 1)
    assert (gathered, sent) == (["", "x", "xx"], [{"from": 1}])


def test_work_can_be_polled_timed_and_chained():
    tensor = mine(1)
    if RANK == 0:
        work = dist.all_reduce(tensor, async_op=True)
        with pytest.raises(RuntimeError, match="has not finished within"):
            work.wait(timedelta(milliseconds=5))
        assert not work.is_completed()
    halay.torch.barrier()
    if RANK != 0:
        work = dist.all_reduce(tensor, async_op=True)

    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    assert_values(work.get_future().then(again).wait(), TOTAL * SIZE)
    assert work.is_completed()


def test_a_barrier_finishes_earlier_calls():
    whole = torch.zeros(SIZE)
    dist.all_gather_into_tensor(whole, mine(1), async_op=True)
    dist.barrier()
    assert whole.tolist() == [1, 2, 3]


def test_messages_go_round_a_ring_and_are_matched_by_tag():
    large, strided = torch.empty(1 << 20), torch.empty(2, 2).t()
    steps = [dist.P2POp(dist.isend, mine(1 << 20), NEXT), dist.P2POp(dist.irecv, large, PREVIOUS)]
    for work in dist.batch_isend_irecv(steps):
        work.wait()
    assert_values(large, PREVIOUS + 1)
    scalar, square = torch.empty(()), torch.arange(4.0).view(2, 2)
    sends = [dist.isend(mine(), NEXT, tag=1), dist.isend(square, NEXT, tag=2)]
    dist.recv(strided, PREVIOUS, tag=2)
    dist.recv(scalar, PREVIOUS, tag=1)
    assert all(work.wait() for work in sends)
    assert_close([strided, scalar], [square, torch.tensor(PREVIOUS + 1.0)])


def test_a_subgroup_counts_ranks_globally():
    pair = dist.new_group([1, 2])
    if RANK != 0:
        total, sent = mine(1), mine(1)
        dist.all_reduce(total, group=pair)
        dist.broadcast(sent, 2, group=pair)
        assert (total.item(), sent.item()) == (5, 3)
        dist.destroy_process_group(pair)
    dist.barrier()


def test_a_refused_call_names_its_place_and_leaves_the_group_usable():
    place = r"all_gather of \[1\] in the default group \(ranks_backend.py:\d+\)"
    with pytest.raises(ValueError, match=f"{place}: the output has 2 elements"):
        dist.all_gather_into_tensor(torch.empty(2), mine(1))
    dist.all_gather_into_tensor(torch.empty(SIZE), mine(1))


def test_an_open_receive_holds_up_no_other():
    stop, data = torch.zeros(1), torch.zeros(1)
    standing = dist.irecv(stop, PREVIOUS, tag=1)
    sent = dist.isend(mine(1), NEXT, tag=2)
    assert dist.recv(data, tag=2) == PREVIOUS
    assert not standing.is_completed()
    dist.barrier()
    dist.send(mine(1), NEXT, tag=1)
    assert standing.wait() and sent.wait() and standing.is_completed()
    assert_values(torch.cat([stop, data]), PREVIOUS + 1)


def test_a_message_of_another_length_is_an_error():
    sent = dist.isend(mine(3), NEXT)
    with pytest.raises(RuntimeError, match=rf"recv of \[2\] .* rank {PREVIOUS} sent 12 u8"):
        dist.recv(mine(2), PREVIOUS)
    sent.wait()


def test_calls_on_one_tensor_follow_each_other_with_no_wait():
    tensor, strided, whole = mine(1), mine(2, 2).t(), torch.zeros(SIZE)
    works = [dist.all_reduce(tensor, async_op=True) for _ in range(3)]
    dist.all_reduce(strided, async_op=True)
    dist.all_gather_into_tensor(whole, mine(1), async_op=True)
    dist.barrier()
    assert (tensor.item(), whole.tolist()) == (TOTAL * SIZE**2, [1, 2, 3])
    assert_values(strided, TOTAL)
    assert all(work.is_completed() for work in works)


def test_an_input_may_lie_within_its_output():
    whole, summed = mine(SIZE), mine(SIZE)
    dist.all_gather_into_tensor(whole, whole[RANK : RANK + 1])
    dist.reduce_scatter_tensor(summed[RANK : RANK + 1], summed)
    assert (whole.tolist(), summed[RANK].item()) == ([1, 2, 3], TOTAL)


def test_coalesced_calls():
    tensors = [mine(2), mine(3)]
    lists = [[torch.zeros_like(tensor) for tensor in tensors] for _ in RANKS]
    dist.all_gather_coalesced(lists, tensors)
    dist.all_reduce_coalesced(tensors)
    assert [[part[0].item() for part in parts] for parts in lists] == [[1, 1], [2, 2], [3, 3]]
    assert_values(tensors[0], TOTAL)


def test_complex_and_float8_tensors():
    numbers = torch.complex(mine(2), -mine(2))
    dist.broadcast(numbers, 1)
    dist.all_reduce(numbers)
    assert numbers.tolist() == [SIZE * (2 - 2j)] * 2
    small = mine(2).to(torch.float8_e4m3fn)
    whole = torch.zeros(2 * SIZE).to(small.dtype)
    dist.all_gather_into_tensor(whole, small)
    assert whole.float().tolist() == [1, 1, 2, 2, 3, 3]
    with pytest.raises((ValueError, TypeError, RuntimeError), match="not reduced"):
        dist.all_reduce(small)


def test_each_rank_has_its_own_factor():
    op, tensor, on_root = dist._make_nccl_premul_sum(RANK + 1.0), mine(2), mine(1)
    share = torch.empty(1)
    dist.all_reduce(tensor, op)
    dist.reduce(on_root, 0, op)
    dist.reduce_scatter_tensor(share, mine(SIZE), op)
    assert_values(torch.cat([tensor, share]), 1 + 4 + 9)
    assert on_root.item() == (14 if RANK == 0 else RANK + 1)


def test_the_store_needs_no_port():
    store = dist.distributed_c10d._get_default_store()
    store.set(f"from {RANK}", "x" * 100_000 * RANK)
    assert len(store.get(f"from {NEXT}")) == 100_000 * NEXT
    store.add("count", RANK + 1)
    dist.barrier()
    assert store.add("count", 0) == TOTAL
    with pytest.raises(RuntimeError, match="no rank has set"):
        store.wait(["absent"], timedelta(milliseconds=10))
    with socket.socket() as probe:
        assert probe.connect_ex(("127.0.0.1", int(os.environ["MASTER_PORT"]))) != 0
    dist.barrier()


def test_destroyed_groups_free_what_they_hold():
    def held():
        return [len(list(Path("/proc/self", part).iterdir())) for part in ("fd", "task")]

    before = held()
    for _ in range(40):
        group = dist.new_group()
        dist.all_reduce(mine(1), group=group, async_op=True).get_future().wait()
        dist.destroy_process_group(group)
    del group
    deadline = time.monotonic() + 30
    while any(now > then for now, then in zip(held(), before)):
        assert time.monotonic() < deadline, (before, held())
        time.sleep(0.01)
    dist.barrier()


def test_counters_count_calls_and_bytes():
    before = halay.torch.distributed.counters()
    dist.all_reduce(mine(5))
    after = halay.torch.distributed.counters()
    assert [after[name] - before[name] for name in ("calls", "bytes")] == [1, 20]


def test_another_back_end_starts_beside_it():
    group, tensor = dist.new_group(backend="gloo"), mine(1)
    dist.all_reduce(tensor, group=group)
    assert tensor.item() == SIZE * (SIZE + 1) / 2
    dist.destroy_process_group(group)


@pytest.mark.parametrize(
    "options",
    [{}, {"gradient_as_bucket_view": True}, {"static_graph": True}, {"bucket_cap_mb": 1e-5}],
)
def test_ddp_matches_one_process(options):
    model = DistributedDataParallel(network(RANK), **options)
    assert_same_weights(train(model, SGD(model.parameters(), lr=0.1)), alone())


def test_ddp_with_a_communication_hook():
    model = DistributedDataParallel(network())
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    train(model, SGD(model.parameters(), lr=0.1))
    assert_same_weights(model, alone(), atol=1e-3, rtol=0)


def test_ddp_with_sparse_gradients():
    model = DistributedDataParallel(nn.Embedding(4, 2, sparse=True))
    (SIZE * model(torch.tensor([RANK, 3])).sum()).backward()
    assert_values(model.module.weight.grad.to_dense(), [[1], [1], [1], [3]])


def test_ddp_with_uneven_inputs():
    model = DistributedDataParallel(network())
    with model.join():
        train(model, SGD(model.parameters(), lr=0.1), steps=RANK + 1)
    assert len(set(halay.torch.allgather_object(str(model.state_dict())))) == 1


def test_ddp_refuses_unlike_models():
    with pytest.raises(RuntimeError, match=r"inconsistent|same model"):
        DistributedDataParallel(nn.Linear(2, 2, bias=RANK == 0))
