"""Broadcasts of models and optimizers, and elastic state in a job of fixed size."""

import copy
import random

import pytest
import torch
from replicas import (
    RANK,
    SIZE,
    alone,
    assert_same_weights,
    assert_values,
    distributed,
    loss,
    mine,
    network,
    train,
)
from torch import nn
from torch.optim import LBFGS, SGD, Adam
from torch.testing import assert_close

import halay.torch as hvd
from halay.exceptions import HostsUpdatedInterrupt
from halay.torch.elastic import ElasticSampler, TorchState, state


@pytest.mark.parametrize(
    "form",
    [
        lambda model: model.state_dict(),
        lambda model: dict(list(model.named_parameters())[:: -1 if RANK else 1]),
        lambda model: list(model.parameters()),
        lambda model: list(model.named_parameters()),
    ],
)
def test_broadcast_parameters_takes_dicts_and_lists(form):
    model = network(RANK)
    hvd.broadcast_parameters(form(model), 1)
    assert_same_weights(model, network(1))


def test_broadcast_parameters_takes_buffers_and_tied_weights():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(2))
    model[1].weight = model[0].weight
    model.register_buffer("mask", torch.ones(2, 2, dtype=torch.bool).t())
    for tensor in model.state_dict().values():
        tensor.fill_(RANK == 1)
    hvd.broadcast_parameters(model.state_dict(), 1)
    assert all((tensor == 1).all() for tensor in model.state_dict().values())


def test_broadcast_parameters_takes_views_that_overlap_on_some_ranks():
    memory = torch.arange(4.0) + 10 * RANK
    views = {
        "a": memory[:3],
        "b": memory[1:].clone() if RANK == 2 else memory[1:],
        "c": memory[::2],
    }
    hvd.broadcast_parameters(views, 1)
    assert [view.tolist() for view in views.values()] == [[10, 11, 12], [11, 12, 13], [10, 12]]


def test_optimizer_state_finds_its_parameter_by_name():
    weights = {name: nn.Parameter(torch.zeros(1)) for name in "ab"}
    plain = SGD([*weights.values()][:: -1 if RANK else 1], lr=1, momentum=0.9)
    optimizer = hvd.DistributedOptimizer(plain, weights.items())
    for value, weight in enumerate(weights.values(), start=10 * RANK):
        optimizer.state[weight]["momentum_buffer"] = torch.tensor([float(value)])
    hvd.broadcast_optimizer_state(optimizer, 0)
    assert [optimizer.state[w]["momentum_buffer"].item() for w in weights.values()] == [0, 1]


def test_what_cannot_be_broadcast_is_a_value_error():
    with pytest.raises(ValueError, match="generator"):
        hvd.broadcast_parameters(network().parameters(), 0)
    with pytest.raises(ValueError, match="str under 'extra'"):
        hvd.broadcast_parameters({"a": mine(1), "extra": "text"}, 0)
    with pytest.raises(ValueError, match="LBFGS"):
        hvd.broadcast_optimizer_state(LBFGS(network().parameters()), 0)


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("kind", [SGD, Adam])
def test_optimizer_state_and_options_arrive_and_no_weight_moves(kind, steps):
    def make(rank):
        model = network()
        optimizer = kind(model.parameters(), lr=0.1 * (rank + 1), weight_decay=0.1)
        optimizer.param_groups[0]["momentum"] = 0.9
        return train(model, optimizer, steps * (rank == 1), [0]), optimizer

    model, optimizer = make(RANK)
    hvd.broadcast_optimizer_state(optimizer, 1)
    found, expected = optimizer.state_dict(), make(1)[1].state_dict()
    assert found["param_groups"] == expected["param_groups"]
    assert_close(found["state"], expected["state"])
    assert_same_weights(model, make(RANK)[0])


def test_with_no_state_only_dense_parameters_get_zero_gradients():
    model = nn.Sequential(nn.Embedding(2, 2, sparse=True), nn.Linear(2, 1))
    hvd.broadcast_optimizer_state(SGD(model.parameters(), lr=1), 0, model)
    assert model[0].weight.grad is None
    assert_values(model[1].weight.grad, 0)


def test_it_reconciles_ranks_that_have_made_different_numbers_of_models():
    _older = [distributed(network(5)) for _ in range(RANK)]
    model = network()
    optimizer = distributed(model)
    hvd.broadcast_optimizer_state(optimizer, 0)
    assert_same_weights(train(model, optimizer), alone())


def test_state_syncs_from_rank_0_and_goes_back_to_its_commit_again_and_again():
    model = network(RANK)
    optimizer = distributed(model, Adam)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)
    kept = TorchState(model, optimizer, scheduler=scheduler, seen=[RANK])
    kept.sync()
    assert_same_weights(model, network(0))
    train(model, optimizer)
    kept.commit()
    expected = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))
    for _ in range(2):
        train(model, optimizer)
        scheduler.step()
        kept.seen.append(5)
        kept.restore()
        assert_close((model.state_dict(), optimizer.state_dict()["state"]), expected)
        assert (kept.seen, scheduler.last_epoch) == ([0], 0)
    assert kept.model is model and kept.scheduler is scheduler


def test_a_loss_scaler_is_synced_and_restored_in_place():
    model, scaler = network(), torch.amp.GradScaler("cpu", init_scale=2.0 + RANK)
    kept, optimizer = TorchState(scaler=scaler), SGD(model.parameters(), lr=1)
    kept.sync()
    for _ in range(2):
        scaler.scale(loss(model)).backward()
        scaler.unscale_(optimizer)
        kept.restore()
    assert kept.scaler is scaler and scaler.get_scale() == 2


# The oldest PyTorch has no scaler for the CPU.
test_a_loss_scaler_is_synced_and_restored_in_place.__test__ = hasattr(torch.amp, "GradScaler")


def test_assigning_to_the_state_replaces_what_it_keeps():
    kept = TorchState(network(0))
    kept.model = network(1)
    train(kept.model, SGD(kept.model.parameters(), lr=1))
    kept.restore()
    assert_same_weights(kept.model, network(1))
    assert kept.optimizer is None


def test_a_handler_of_ones_own_can_be_registered():
    calls = []

    class Handler(state.StateHandler):
        def save(self):
            calls.append(self.value)

    registry = state.get_handler_registry()
    state.set_handler_registry([(set, Handler), *registry])
    kept = TorchState(tags={1})
    state.set_handler_registry(registry)
    kept.commit()
    assert calls == [{1}]


def test_run_syncs_first_and_does_not_retry_a_mismatch():
    @hvd.elastic.run
    def run(kept, length):
        calls.append(kept.step)
        return hvd.allreduce(mine(length))

    calls = []
    assert_values(run(TorchState(step=RANK), 1), 2)
    with pytest.raises(hvd.HorovodInternalError, match=r"^Mismatched"):
        run(TorchState(step=RANK + 5), RANK + 1)
    assert calls == [0, 5]


def test_a_reset_runs_the_callbacks():
    kept, calls = TorchState(), []
    kept.register_reset_callbacks([lambda: calls.append(1)])
    kept.on_reset()
    assert calls == [1]
    assert HostsUpdatedInterrupt(True).skip_sync


def test_the_sampler_deals_out_what_is_left_padded_from_the_start():
    sampler = ElasticSampler(range(10), seed=3)
    sampler.set_epoch(2)
    order = list(range(10))
    random.Random(5).shuffle(order)
    assert list(sampler) == (order + order[:2])[RANK::SIZE]
    sampler.record_batch(0, 2)
    assert len(sampler) == 4
    assert sampler.state_dict() == {"epoch": 2, "processed_num": 6}
    sampler.reset()
    assert list(sampler) == (order[6:] + order[6:8])[RANK::SIZE]
    sampler.load_state_dict({"epoch": 2, "processed_num": 9})
    assert list(sampler) == order[9:]
    sampler.set_epoch(3)
    assert sampler.processed_num == 0


def test_the_state_keeps_a_sampler():
    sampler = ElasticSampler(range(12), shuffle=False)
    kept = TorchState(sampler=sampler)
    sampler.record_batch(0, 2 * (RANK == 0))
    kept.sync()
    sampler.record_batch(1, 1)
    kept.restore()
    assert list(sampler) == [6 + RANK, 9 + RANK]
