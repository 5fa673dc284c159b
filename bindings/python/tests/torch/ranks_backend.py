"""The back end of torch.distributed, on 3 ranks under `halay run`."""

from datetime import timedelta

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


def test_errors_name_their_cause_and_leave_the_group_usable():
    with pytest.raises(halay.HalayError, match=r"allreduce.*broadcast|broadcast.*allreduce"):
        dist.broadcast(mine(1), 0) if RANK == 1 else dist.all_reduce(mine(1))
    with pytest.raises(RuntimeError, match="Mismatched"):
        dist.all_reduce(mine(RANK + 1), async_op=True).get_future().wait()
    with pytest.raises(RuntimeError, match="has 2 elements"):
        dist.all_gather_into_tensor(torch.empty(2), mine(1))
    with pytest.raises(NotImplementedError, match="give src"):
        dist.recv(mine(1))
    dist.barrier()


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
