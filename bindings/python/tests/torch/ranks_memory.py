"""A tensor's memory stays where it is while a call has it, on three ranks."""

import pytest
import torch
from replicas import RANK

import halay.torch as hvd
from halay.torch import _storage

# Large enough that freed memory goes back to the system, and touching it is a crash.
COUNT = 1 << 24


def in_flight(tensor, change):
    """Rank 0 makes the change before the other ranks have made the call."""
    if RANK == 0:
        handle = hvd.allreduce_async_(tensor, name="held", op=hvd.Sum)
        change(tensor)
    hvd.barrier()
    if RANK > 0:
        handle = hvd.allreduce_async_(tensor, name="held", op=hvd.Sum)
    hvd.synchronize(handle)


@pytest.mark.parametrize("swap", [lambda x, new: setattr(x, "data", new), torch.Tensor.set_])
def test_new_storage_leaves_the_old_to_the_call(swap):
    tensor, bystanders = torch.ones(COUNT), []

    def change(tensor):
        swap(tensor, torch.zeros(3))
        bystanders.append(torch.full((COUNT,), 100.0))

    in_flight(tensor, change)
    assert (tensor == (3 if RANK else 0)).all()
    assert all((bystander == 100).all() for bystander in bystanders)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool])
@pytest.mark.parametrize(
    "move",
    [
        lambda x: torch.empty(0, dtype=x.dtype).set_(x).resize_(2000),
        lambda x: x.untyped_storage().resize_(0),
        torch.Tensor.share_memory_,
    ],
)
def test_moving_the_memory_is_refused_until_the_call_is_over(move, dtype):
    def change(tensor):
        with pytest.raises(RuntimeError, match=r"not resizable|wait for it"):
            move(tensor)

    tensor = torch.ones(1000, dtype=dtype)
    in_flight(tensor, change)
    assert (tensor == torch.tensor(3, dtype=dtype)).all()
    move(tensor)


def test_a_storage_is_held_until_the_last_call_on_its_views_is_over():
    tensor = torch.ones(8)
    first, second = [hvd.allreduce_async_(half) for half in tensor.chunk(2)]
    hvd.synchronize(first)
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.untyped_storage().resize_(0)
    hvd.synchronize(second)
    tensor.untyped_storage().resize_(0)


def test_a_storage_that_numpy_shares_stays_fixed_after_a_call():
    tensor = torch.ones(8)
    tensor.numpy()
    hvd.allreduce_(tensor)
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.untyped_storage().resize_(0)


def test_a_release_whose_storage_cannot_be_held_gets_a_copy(monkeypatch):
    monkeypatch.setattr(_storage, "_FLAG_OFFSET", None)
    tensor = torch.ones(COUNT)
    in_flight(tensor, lambda tensor: tensor.resize_(2 * COUNT).resize_(COUNT))
    assert (tensor == 3).all()


def test_overlapping_calls_are_refused():
    tensor = torch.ones(4, 4)
    with pytest.raises(ValueError, match="tied weight"):
        hvd.grouped_allreduce_([tensor, tensor])
    handle = hvd.allreduce_async_(tensor, op=hvd.Sum)
    for view in [tensor, tensor[3:], tensor.t(), tensor[:, 3]]:
        with pytest.raises(ValueError, match="shares memory"):
            hvd.allreduce_(view)
    assert (hvd.synchronize(handle) == 3).all()
