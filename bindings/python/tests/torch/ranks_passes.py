"""Gradients are final when backward() returns, however the ranks' passes differ."""

import inspect
import threading
import warnings

import pytest
import torch
from replicas import (
    RANK,
    RANKS,
    SIZE,
    TOTAL,
    alone,
    assert_same_weights,
    assert_values,
    distributed,
    loss,
    network,
    noise,
    process_set,
    train,
)
from torch import nn
from torch.optim import SGD
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import halay.torch as hvd


def zeros(count, **options):
    weights = [nn.Parameter(torch.zeros(1, dtype=torch.float64)) for _ in range(count)]
    return weights, hvd.DistributedOptimizer(SGD(weights, lr=1), **options)


def gradients(weights):
    return [None if weight.grad is None else weight.grad.item() for weight in weights]


def assert_replicas_are_equal(weights):
    flat = nn.utils.parameters_to_vector(weights).detach()
    assert all(torch.equal(flat, other) for other in hvd.allgather(flat[None]))


def record_calls(chosen, monkeypatch):
    """Returns a list that gets the name of each allreduce in a process set."""
    names, group = [], chosen._channel.group

    class Recorder:
        def allreduce(self, name, *arguments, **options):
            names.append(name)
            return group.allreduce(name, *arguments, **options)

        def __getattr__(self, attribute):
            return getattr(group, attribute)

    monkeypatch.setattr(chosen._channel, "group", Recorder())
    return names


@pytest.fixture
def calls(monkeypatch):
    return record_calls(hvd.global_process_set, monkeypatch)


def replace(parameter):
    parameter.grad = parameter.grad.clamp(-0.1, 0.1)


def replace_data(parameter):
    parameter.grad.data = parameter.grad.data.clamp(-0.1, 0.1)


def change_data(parameter):
    parameter.grad.data.clamp_(-0.1, 0.1)


@pytest.mark.parametrize("groups", [None, 2])
@pytest.mark.parametrize("edit", [replace, replace_data, change_data])
def test_edits_after_backward_apply_to_the_reduced_gradient(edit, groups):
    def run(model, optimizer, ranks):
        for step in range(3):
            optimizer.zero_grad()
            loss(model, step, ranks).backward()
            for parameter in model.parameters():
                edit(parameter)
            optimizer.step()
        return model

    model, expected = network(), network()
    run(expected, SGD(expected.parameters(), lr=0.1), RANKS)
    assert_same_weights(run(model, distributed(model, groups=groups), [RANK]), expected)


def test_a_gradient_travels_during_the_pass_and_cannot_be_touched_meanwhile(calls):
    model, seen = network(), []
    optimizer = distributed(model)
    model[0].weight.register_hook(lambda _: seen.append((len(calls), model[2].weight.grad)))
    loss(model).backward()
    optimizer.step()
    assert seen[0][0] >= 2 and seen[0][1] is None


def test_a_usual_pass_sends_one_status_and_its_step_sends_nothing(monkeypatch):
    with process_set([0, 1]) as pair:
        if pair.included():
            model = network()
            optimizer = distributed(model, process_set=pair)
            train(model, optimizer, steps=1)
            calls = record_calls(pair, monkeypatch)
            optimizer.zero_grad()
            loss(model).backward()
            assert len(calls) == 4 + 1
            optimizer.step()
            assert len(calls) == 4 + 1


def test_a_hook_that_comes_after_the_optimizers_sees_the_ranks_own_gradient():
    (weight,), optimizer = zeros(1, op=hvd.Sum)
    weight.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", p.grad.square()))
    (weight * (RANK + 1)).backward()
    assert gradients([weight]) == [1 + 4 + 9]
    optimizer.step()


@pytest.mark.parametrize("groups", [None, 1])
def test_a_parameter_that_one_rank_used_is_final_on_all(groups):
    weights, optimizer = zeros(SIZE + 1, groups=groups)
    (SIZE * weights[RANK]).backward()
    assert gradients(weights) == [1, 1, 1, None]
    optimizer.step()
    assert gradients(weights) == [1, 1, 1, 0]


@pytest.mark.parametrize("idle", [0, 2])
@pytest.mark.parametrize("op", [hvd.Sum, hvd.Average])
def test_a_rank_with_no_pass_gets_the_gradients_as_the_others_edited_them(op, idle):
    weights, optimizer = zeros(2, op=op)
    for step in (1, 2):
        optimizer.zero_grad()
        if idle != RANK:
            (30 * weights[0] + 40 * weights[1]).backward()
        nn.utils.clip_grad_norm_(weights, 5)
        optimizer.step()
        assert_close(torch.cat(weights).float(), step * torch.tensor([-3.0, -4.0]))
    assert_replicas_are_equal(weights)


@pytest.mark.parametrize("groups", [None, 1])
@pytest.mark.parametrize("op", [hvd.Sum, hvd.Average])
def test_separate_heads_in_any_order(op, groups):
    weights, optimizer = zeros(3, op=op, groups=groups)
    for _ in range(2):
        optimizer.zero_grad()
        for turn in range(3):
            head = (RANK + turn) % 3
            (weights[head] * (RANK + 1) * (head + 1)).backward()
        whole = TOTAL if op == hvd.Sum else TOTAL / SIZE
        assert gradients(weights) == pytest.approx([whole, 2 * whole, 3 * whole])
        optimizer.step()
    assert_replicas_are_equal(weights)


@pytest.mark.parametrize("seed", range(12))
def test_random_passes_give_the_sum_of_them_all(seed):
    """Ranks differ in how many passes they run, and in what each touches of two optimizers."""
    passes, draws = 1 + seed % 3, torch.Generator().manual_seed(seed)
    options = {"op": hvd.Sum, "backward_passes_per_step": passes, "groups": seed // 6}
    (first, one), (second, other) = zeros(2, **options), zeros(2, **options)
    weights, expected = [*first, *second], torch.zeros(4, dtype=torch.float64)
    for _ in range(4):
        used = torch.rand((SIZE, 4, 4), generator=draws) < 0.5
        used &= used.cumsum(1) <= passes
        factors = used * torch.randint(1, 100, used.shape, generator=draws)
        for row in filter(any, factors[RANK].tolist()):
            sum(weight * factor for weight, factor in zip(weights, row) if factor).backward()
        for optimizer in (one, other):
            optimizer.step()
            optimizer.zero_grad(set_to_none=bool(seed % 2))
        expected -= factors.sum((0, 1))
        assert_close(torch.cat(weights), expected)


def test_sparse_gradients_from_passes_that_come_apart():
    table, bias = nn.Embedding(3, 2, sparse=True), nn.Parameter(torch.zeros(1))
    optimizer = hvd.DistributedOptimizer(SGD([table.weight, bias], lr=1), op=hvd.Sum)
    losses = [table(torch.tensor([RANK])).sum(), bias.sum()]
    for each in losses[:: -1 if RANK == 1 else 1][: 2 - (RANK == 2)]:
        each.backward()
    optimizer.step()
    assert table.weight.grad.is_sparse
    assert_values(table.weight.grad.to_dense(), 1)
    assert_values(bias.grad, 2)


def test_a_gradient_that_is_sparse_on_some_ranks_and_dense_on_others():
    table = nn.Embedding(3, 2, sparse=RANK != 1)
    optimizer = distributed(table, op=hvd.Sum)
    table(torch.tensor([RANK])).sum().backward()
    assert_values(table.weight.grad, 1)
    optimizer.step()


@pytest.mark.parametrize("counts", [(1, 1, 1), (1, 2, 0)])
def test_edits_before_an_early_step_leave_equal_replicas(counts):
    model = network()
    optimizer = distributed(model, backward_passes_per_step=2)
    for step in range(counts[RANK]):
        loss(model, step).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    optimizer.step()
    assert not torch.equal(model[0].weight, network()[0].weight)
    assert_replicas_are_equal(model.parameters())


def test_clipping_beside_a_gradient_that_was_set_by_hand_leaves_equal_replicas():
    weights, optimizer = zeros(2)
    weights[0].backward()
    weights[1].grad = noise(RANK, 1)
    nn.utils.clip_grad_norm_(weights, 0.1)
    optimizer.step()
    assert_replicas_are_equal(weights)


@pytest.mark.parametrize("order", [1, -1])
def test_clipping_beside_an_optimizer_that_steps_early_leaves_equal_replicas(order):
    ((reduced,), one), ((local,), other) = zeros(1), zeros(1, backward_passes_per_step=2)
    (reduced + RANK * local).backward()
    nn.utils.clip_grad_norm_([reduced, local], 0.1)
    for optimizer in (one, other)[::order]:
        optimizer.step()
    assert_replicas_are_equal([reduced, local])


def test_a_pass_after_synchronize_adds_to_a_sum():
    weights, optimizer = zeros(2, op=hvd.Sum)
    for step in (1, 2):
        optimizer.zero_grad()
        for _ in range(2):
            (weights[0] + (weights[1] if RANK else 0)).backward()
            optimizer.synchronize()
        with optimizer.skip_synchronize():
            optimizer.step()
        assert_values(torch.cat(weights), [-6 * step, -4 * step])


def test_thawed_and_added_parameters_are_final_in_their_first_pass():
    thawed, added = nn.Parameter(torch.zeros(1), requires_grad=False), nn.Parameter(torch.zeros(1))
    optimizer = hvd.DistributedOptimizer(SGD([thawed], lr=1))
    assert not thawed.requires_grad
    optimizer.add_param_group({"params": [added]})
    (RANK * (thawed.requires_grad_() + added)).backward()
    assert gradients([thawed, added]) == [1, 1]
    optimizer.step()


def test_a_gan_whose_ranks_differ_in_what_the_loss_passes_through():
    ((maker,), making), ((judge,), judging) = zeros(1, op=hvd.Sum), zeros(1, op=hvd.Sum)
    for _ in range(2):
        judge.backward()
        judging.step()
        judging.zero_grad()
        (maker + (100 * judge if RANK else 0)).backward()
        assert gradients([maker, judge]) == [SIZE, 200]
        making.step()
        making.zero_grad()
        judging.synchronize()
        judging.zero_grad()
    assert_values(torch.cat([maker, judge]), -2 * SIZE)


@pytest.mark.parametrize("is_idle", [False, True])
def test_a_member_whose_pass_does_not_reach_the_smaller_sets_optimizer(is_idle):
    with process_set([0, 1]) as pair:
        (shared,), outer = zeros(1, op=hvd.Sum)
        (expert,), inner = zeros(1, op=hvd.Sum, process_set=pair)
        if RANK == 0 or not is_idle:
            (shared + (5 * expert if RANK == 0 else 0)).backward()
        outer.step()
        inner.step()
        assert_values(torch.cat([shared, expert]), [-1 if is_idle else -SIZE, -5 * (RANK < 2)])


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("use_reentrant", [True, False])
def test_checkpointed_layers_wait_only_at_the_end_of_the_outermost_pass(use_reentrant, calls):
    def nested(batch):
        return checkpoint(model[2], model[1](batch), use_reentrant=use_reentrant)

    model, expected = network(), network()
    optimizer = distributed(model)
    batch = noise(RANK, 3, 4).requires_grad_()
    hidden = checkpoint(model[0], batch, use_reentrant=use_reentrant)
    checkpoint(nested, hidden, use_reentrant=use_reentrant).square().mean().backward()
    assert len(calls) == 4 + 1
    loss(expected, 0, RANKS).backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in expected.parameters()])
    optimizer.step()


def test_autograd_grad_sends_nothing_and_gradients_set_from_it_are_reduced_in_step(calls):
    weights, optimizer = zeros(2, op=hvd.Sum)
    for step in (1, 2):
        calls.clear()
        found = torch.autograd.grad((weights[0] + weights[1]).exp().log().sum(), weights)
        assert not calls
        for weight, gradient in zip(weights, found):
            weight.grad = gradient
        optimizer.step()
        assert_values(torch.cat(weights), -step * SIZE)


@pytest.mark.parametrize("failing", [RANKS, [1]])
def test_training_goes_on_after_an_exception_in_backward(failing):
    model = network()
    optimizer = distributed(model)
    hidden = model[0](noise(RANK, 3, 4))
    if RANK in failing:
        hidden.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model[2](hidden).sum().backward()
    else:
        model[2](hidden).sum().backward()
    optimizer.synchronize()
    assert_same_weights(train(model, optimizer), alone())


def test_a_mismatch_is_raised_by_backward():
    weight = nn.Parameter(torch.zeros(1 + (RANK == 1)))
    optimizer = hvd.DistributedOptimizer(SGD([weight], lr=1))
    with pytest.raises(hvd.HalayError, match=r"^Mismatched"):
        weight.sum().backward()
    optimizer.zero_grad()


def test_gradients_that_are_overlapping_views_of_one_buffer():
    weights, memory = [nn.Parameter(torch.zeros(2)) for _ in range(2)], torch.zeros(3)
    weights[0].grad, weights[1].grad = memory[:2], memory[1:]
    optimizer = hvd.DistributedOptimizer(SGD(weights, lr=1), op=hvd.Sum)
    for _ in range(2):
        optimizer.zero_grad(set_to_none=False)
        (weights[0].sum() + 10 * weights[1].sum()).backward()
        assert_values(memory, [SIZE, 11 * SIZE, 10 * SIZE])
        optimizer.step()


def test_a_sum_that_two_optimizers_step_with_is_summed_once():
    weights, first = zeros(1, op=hvd.Sum)
    second = hvd.DistributedOptimizer(SGD(weights, lr=10), op=hvd.Sum)
    for step in (1, 2):
        weights[0].grad = None
        weights[0].backward()
        first.step()
        second.step()
        assert_values(weights[0], -11 * SIZE * step)


def test_inspecting_an_optimizer_makes_no_call(calls):
    _, optimizer = zeros(1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert inspect.getmembers(optimizer)
    assert not calls


def test_optimizers_that_ranks_wrapped_in_another_order_are_refused():
    models = [network(0), network(1)]
    optimizers = {model: distributed(model) for model in models[:: -1 if RANK else 1]}
    loss(models[0]).backward()
    with pytest.raises(hvd.HalayError, match=f"rank {RANK} is using an optimizer of 4 parameters"):
        optimizers[models[0]].step()
    assert_same_weights(models[0], network(0))


@pytest.mark.parametrize("op", [hvd.Average, hvd.Adasum])
def test_unnamed_parameters_that_ranks_list_in_another_order_are_refused(op):
    with process_set([0, 1]) as pair:
        if pair.included():
            weights = [nn.Parameter(noise(seed, 2)) for seed in range(2)]
            plain = SGD(weights[:: -1 if RANK else 1], lr=1)
            optimizer = hvd.DistributedOptimizer(plain, op=op, process_set=pair)
            (weights[0] * weights[1]).sum().backward()
            with pytest.raises(ValueError, match="same weights under different names"):
                optimizer.step()


def test_two_threads_that_train_in_one_process_set_at_once_are_refused(calls):
    ((first,), waiting), ((second,), _other) = zeros(1), zeros(1)
    thread = threading.Thread(target=waiting.step)
    if RANK == 0:
        thread.start()
        while not calls:
            thread.join(0.001)
        with pytest.raises(RuntimeError, match="two threads"):
            second.backward()
    hvd.barrier()
    thread.join() if RANK == 0 else waiting.step()
    assert_values(first.grad, 0)
