"""The gradients of collectives, and SyncBatchNorm."""

import pytest
import torch
from replicas import RANK, RANKS, SIZE, TOTAL, assert_values, mine, noise, process_set
from torch import nn
from torch.testing import assert_close

import halay.torch as hvd


def gradient(call, *shape, upstream=None):
    """Unless `upstream` makes one, the result's gradient is this rank's number, from 1."""
    tensor = torch.ones(shape, requires_grad=True)
    result = call(tensor)
    result.backward(mine(*result.shape) if upstream is None else upstream)
    return tensor.grad


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (hvd.allreduce, 2),
        (lambda t: hvd.allreduce(t, name="named", op=hvd.Sum), TOTAL),
        (lambda t: hvd.allreduce(t, prescale_factor=2, postscale_factor=3), 12),
        (lambda t: hvd.allreduce(t, compression=hvd.Compression.fp16), 2),
        (lambda t: hvd.allreduce(t).mul_(5), 10),
        (lambda t: sum(hvd.grouped_allreduce([t, 2 * t, t.detach().int()])), 6),
        (lambda t: hvd.grouped_allreduce([t, 2 * t])[0], 2),
        (lambda t: hvd.broadcast(t, 1), 2 * (RANK == 1)),
        (lambda t: hvd.allgather(t.bfloat16()).mul_(2).float(), 4),
        (lambda t: hvd.grouped_allgather([t > 0, t])[1], 2),
        (hvd.alltoall, [1, 2, 3]),
        (hvd.reducescatter, [1, 2, 3]),
        (lambda t: hvd.reducescatter(t, op=hvd.Sum), [3, 6, 9]),
        (lambda t: hvd.reducescatter(t, prescale_factor=2, postscale_factor=5), [10, 20, 30]),
        (lambda t: sum(hvd.grouped_reducescatter([t, t], op=hvd.Sum)), [6, 12, 18]),
    ],
)
def test_gradients_are_horovods(call, expected):
    assert_values(gradient(call, SIZE), expected)


def test_allgathers_gradient_is_the_ranks_own_rows_of_the_average():
    rows = torch.arange(3.0)
    found = gradient(hvd.allgather, RANK, upstream=rows * (RANK + 1))
    assert_close(found, 2 * rows.split([0, 1, 2])[RANK])


def test_rows_that_alltoall_did_not_deal_have_no_gradient():
    found = gradient(lambda t: hvd.alltoall(t, [2, 0, 1])[0], 4)
    assert found.tolist() == [1, 1, 3, 0]


def test_gradients_stay_within_a_process_set():
    with process_set([1, 2]) as pair:
        if pair.included():
            found = gradient(lambda t: hvd.broadcast(t, 2, process_set=pair), 1)
            assert_values(found, 2.5 * (RANK == 2))
            assert_values(gradient(lambda t: hvd.allgather(t, process_set=pair), 1), 2.5)


def test_a_gradient_has_a_gradient():
    tensor = mine(1).requires_grad_()
    (first,) = torch.autograd.grad(hvd.allreduce(tensor).square(), tensor, create_graph=True)
    assert_values(first, 4)
    assert_values(torch.autograd.grad(first, tensor)[0], 2)


def test_other_forms_have_no_gradient():
    tensor = mine(1).requires_grad_()
    assert not hvd.synchronize(hvd.allreduce_async(tensor)).requires_grad
    assert not hvd.synchronize(hvd.broadcast_async(tensor, 0)).requires_grad
    with torch.no_grad():
        assert not hvd.allreduce(tensor).requires_grad
    assert hvd.broadcast_(tensor, 0).is_leaf


@pytest.mark.parametrize("counts", [(2, 5, 1), (3, 0, 2)])
@pytest.mark.parametrize(
    ("plain", "trailing", "options"),
    [
        (nn.BatchNorm1d, (), {}),
        (nn.BatchNorm2d, (2, 3), {"momentum": None}),
        (nn.BatchNorm1d, (3,), {"affine": False, "track_running_stats": False}),
    ],
)
def test_sync_batch_norm_matches_one_process(plain, trailing, options, counts):
    layer, whole = hvd.SyncBatchNorm(4, **options).double(), plain(4, **options).double()
    for parameter in (*layer.parameters(), *whole.parameters()):
        parameter.detach().copy_(noise(9, 4))
    for step in range(2):
        batch = (3 * noise(step, sum(counts), 4, *trailing) + 10).requires_grad_()
        upstream = noise(step + 5, *batch.shape)
        expected = whole(batch)
        expected.backward(upstream)
        part = batch.detach().split(counts)[RANK].requires_grad_()
        output = layer(part)
        output.backward(upstream.split(counts)[RANK])
        assert_close(output, expected.split(counts)[RANK])
        assert_close(part.grad, batch.grad.split(counts)[RANK])
    assert_close(layer.state_dict(), whole.state_dict())
    for ours, theirs in zip(layer.parameters(), whole.parameters()):
        assert_close(hvd.allreduce(ours.grad, op=hvd.Sum), theirs.grad)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sync_batch_norm_keeps_the_inputs_type_and_its_precision(dtype):
    offset = 1000 if dtype is torch.float32 else 0
    batches = [(noise(rank, 8, 2) + offset).to(dtype) for rank in RANKS]
    output = hvd.SyncBatchNorm(2)(batches[RANK].requires_grad_())
    output.sum().backward()
    expected = nn.BatchNorm1d(2).double()(torch.cat(batches).double()).chunk(SIZE)[RANK]
    assert_close(output, expected.to(dtype), atol=1e-3, rtol=1e-2)


def test_sync_batch_norm_talks_to_nobody_in_eval_mode():
    if RANK == 0:
        batch = noise(0, 3, 2).float()
        assert_close(hvd.SyncBatchNorm(2).eval()(batch), nn.BatchNorm1d(2).eval()(batch))


def test_sync_batch_norm_leaves_out_joined_ranks():
    if RANK == 0:
        batch = noise(0, 3, 2).float()
        assert_close(hvd.SyncBatchNorm(2)(batch), nn.BatchNorm1d(2)(batch))
    hvd.join()


def test_sync_batch_norm_keeps_its_statistics_when_every_batch_is_empty():
    layer = hvd.SyncBatchNorm(2)
    layer(torch.zeros(0, 2))
    assert_values(layer.running_var, 1)


def test_sync_batch_norm_refuses_ranks_that_are_in_different_layers():
    layers = nn.ModuleDict({"left": hvd.SyncBatchNorm(2), "right": hvd.SyncBatchNorm(2)})
    hvd.DistributedOptimizer(torch.optim.SGD(layers.parameters(), lr=1), layers.named_parameters())
    name = "left" if RANK else "right"
    with pytest.raises(hvd.HalayError, match=f"rank {RANK} is in the SyncBatchNorm of '{name}"):
        layers[name](mine(3, 2))


def test_sync_batch_norm_refuses_a_wrong_shape():
    with pytest.raises(ValueError, match=r"\[batch, 2, \.\.\.\], and got \[3\]"):
        hvd.SyncBatchNorm(2)(mine(3))
