"""What needs PyTorch's dispatcher, and so 2.14, on 3 ranks under `halay run`."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from replicas import RANK, SIZE, TOTAL, alone, assert_same_weights, mine, network, train
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD

import halay.torch


@pytest.fixture(autouse=True, scope="module")
def group():
    dist.init_process_group("halay")
    yield
    dist.destroy_process_group()


def test_the_profiler_sees_a_call():
    with torch.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(mine(2, 3))
    events = {event.name: event for event in profile.events()}
    assert "c10d::allreduce_" in events
    assert events["halay:all_reduce"].input_shapes == [[2, 3]]


def test_each_device_has_its_back_end():
    for backend, carried in [("cpu:halay,cuda:gloo", 1), ("cpu:gloo,cuda:halay", 0)]:
        group, tensor = dist.new_group(backend=backend), mine(1)
        before = halay.torch.distributed.counters()["calls"]
        work = dist.all_reduce(tensor, group=group, async_op=True)
        assert work.wait() and work.is_completed() and tensor.item() == TOTAL
        assert halay.torch.distributed.counters()["calls"] - before == carried
        dist.destroy_process_group(group)


def test_ranks_count_in_the_order_given():
    listed = dist.new_group([2, 0, 1], sort_ranks=False)
    split = dist.group.WORLD.split_group([2, 0, 1], group_name="split")
    for group in listed, split:
        whole, sent = torch.empty(SIZE), mine(1)
        group.all_gather_single(whole, mine(1)).wait()
        group.broadcast(sent, 0).wait()
        assert (whole.tolist(), sent.item()) == ([3, 1, 2], 3)


def test_a_monitored_barrier_names_the_missing_rank():
    group = dist.new_group()
    dist.monitored_barrier(group)
    if RANK != 2:
        with pytest.raises(RuntimeError, match=["Rank 2 failed", "not all ranks came"][RANK]):
            dist.monitored_barrier(group, timedelta(seconds=1))
    dist.barrier()


@pytest.mark.filterwarnings("error:Dynamo does not know")
def test_a_compiled_ddp_model_matches_one_process():
    model = torch.compile(DistributedDataParallel(network(RANK)), backend="aot_eager")
    assert_same_weights(train(model, SGD(model.parameters(), lr=0.1)), alone())


def test_ddp_with_its_built_in_hook():
    model = DistributedDataParallel(network())
    model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    train(model, SGD(model.parameters(), lr=0.1))
    assert_same_weights(model, alone(), atol=1e-3, rtol=0)


def test_checkpoints_load_from_rank_0_and_save_in_the_background(tmp_path):
    model, folder = fully_shard(network(RANK)), [tmp_path]
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, network(7).state_dict() if RANK == 0 else {}, options=options)
    dist.broadcast_object_list(folder)
    checkpoint.async_save(model.state_dict(), checkpoint_id=folder[0]).result()
    loaded = network()
    checkpoint.load(loaded.state_dict(), checkpoint_id=folder[0])
    assert_same_weights(loaded, network(7))
