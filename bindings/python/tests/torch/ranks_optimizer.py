"""DistributedOptimizer, against one process with the combined batch."""

import warnings

import pytest
import torch
from replicas import (
    RANK,
    RANKS,
    SIZE,
    alone,
    assert_same_weights,
    assert_values,
    distributed,
    loss,
    network,
    process_set,
    train,
)
from torch import nn
from torch.optim import LBFGS, SGD, Adam
from torch.testing import assert_close

import halay.torch as hvd


def test_it_is_a_new_object_of_a_subclass_with_the_same_name_and_state():
    model = network()
    plain = Adam(model.parameters(), lr=0.1)
    train(model, plain, steps=1)
    optimizer = hvd.DistributedOptimizer(plain)
    assert optimizer is not plain and isinstance(optimizer, Adam)
    assert type(optimizer).__name__ == "Adam" and type(optimizer) is not Adam
    assert_close(optimizer.state_dict()["state"], plain.state_dict()["state"])
    assert len(optimizer.state) == 4


@pytest.mark.parametrize(
    "options",
    [{}, {"gradient_predivide_factor": 4.0}, {"groups": 2}, {"groups": 9}, {"groups": 0}],
)
@pytest.mark.parametrize("kind", [SGD, Adam])
def test_it_matches_one_process(kind, options):
    model = network()
    assert_same_weights(train(model, distributed(model, kind, **options)), alone(kind))


def test_sum_and_compression():
    model = network()
    assert_same_weights(train(model, distributed(model, op=hvd.Sum)), alone(lr=0.1 * SIZE))
    model = network()
    train(model, distributed(model, compression=hvd.Compression.fp16))
    assert_same_weights(model, alone(), atol=1e-3, rtol=0)
    assert_close(model[0].weight.grad, model[0].weight.grad.half().double(), atol=0, rtol=0)


@pytest.mark.parametrize("groups", [None, 1])
def test_predividing_keeps_a_sum_from_overflowing(groups):
    weight = nn.Parameter(torch.zeros(1))
    optimizer = hvd.DistributedOptimizer(
        SGD([weight], lr=1), gradient_predivide_factor=4, groups=groups
    )
    (weight * 3e38).backward()
    optimizer.synchronize()
    assert_values(weight.grad, 3e38)


@pytest.mark.parametrize("counted", [True, False])
def test_groups_hold_whatever_order_a_rank_lists_parameters_in(counted):
    model = network()
    parameters = list(model.parameters())[:: -1 if RANK else 1]
    groups = 3 if counted else [[*model[0].parameters()][:: -1 if RANK else 1]]
    optimizer = hvd.DistributedOptimizer(
        SGD(parameters, lr=0.1), model.named_parameters(), groups=groups
    )
    hvd.broadcast_optimizer_state(optimizer, 0)
    assert_same_weights(train(model, optimizer), alone())


def test_passes_are_summed_and_their_number_can_change():
    model, expected = network(), network()
    optimizer, plain = (
        distributed(model, backward_passes_per_step=2),
        SGD(expected.parameters(), 0.1),
    )
    # The last step comes early, as at the end of an epoch.
    for passes, next_passes in ((2, 3), (3, 3), (1, 3)):
        for step in range(passes):
            loss(model, step).backward()
            loss(expected, step, RANKS).backward()
        for each in (optimizer, plain):
            each.step()
            each.zero_grad()
        optimizer.set_backward_passes_per_step(next_passes)
    assert optimizer.backward_passes_per_step == 3
    assert_same_weights(model, expected)


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda model, _: loss(model).backward(), "backward_passes_per_step=1"),
        (lambda _, optimizer: optimizer.zero_grad(), r"call optimizer.synchronize\(\) first"),
    ],
)
def test_misuse_between_backward_and_step_is_an_assertion_error(misuse, words):
    model = network()
    optimizer = distributed(model)
    loss(model).backward()
    with pytest.raises(AssertionError, match=words):
        misuse(model, optimizer)
    optimizer.load_state_dict(optimizer.state_dict())
    assert_same_weights(train(model, optimizer), alone())


def test_step_after_synchronize_warns_unless_that_is_skipped_and_sums_once():
    weight = nn.Parameter(torch.zeros(1))
    optimizer = hvd.DistributedOptimizer(SGD([weight], lr=1), op=hvd.Sum)
    weight.backward()
    optimizer.synchronize()
    with optimizer.skip_synchronize():
        optimizer.step()
    assert_values(weight, -SIZE)
    optimizer.zero_grad(set_to_none=False)
    weight.backward()
    optimizer.synchronize()
    with pytest.warns(UserWarning, match="skip_synchronize"):
        optimizer.step()
    assert_values(weight, -2 * SIZE)


@pytest.mark.parametrize("groups", [None, 1])
def test_unused_parameters_count_as_zeros(groups):
    weights = [nn.Parameter(torch.zeros(1)) for _ in range(SIZE + 1)]
    optimizer = hvd.DistributedOptimizer(SGD(weights, lr=1), groups=groups)
    (SIZE * weights[RANK]).backward()
    optimizer.step()
    assert [weight.grad.item() for weight in weights] == [1, 1, 1, 0]


def test_frozen_parameters_stay_put_and_thawed_or_added_ones_are_reduced():
    frozen, thawed, added = (nn.Parameter(torch.ones(1)) for _ in range(3))
    thawed.requires_grad_(False)
    optimizer = hvd.DistributedOptimizer(SGD([frozen, thawed], lr=1, weight_decay=0.5))
    frozen.requires_grad_(False), thawed.requires_grad_(True)
    optimizer.add_param_group({"params": [added]})
    for expected in (-0.5, -1.25):
        optimizer.zero_grad()
        (RANK * (frozen + thawed + added)).backward()
        optimizer.step()
        assert_values(torch.cat([frozen, thawed, added]), [1, expected, expected])


@pytest.mark.parametrize("options", [{}, {"sparse_as_dense": True}, {"groups": 1}])
def test_sparse_gradients_even_if_a_rank_has_none(options):
    table, bias = nn.Embedding(4, 2, sparse=True), nn.Parameter(torch.zeros(1))
    optimizer = hvd.DistributedOptimizer(SGD([table.weight, bias], lr=1), **options)
    (SIZE * (bias + (table(torch.tensor([RANK, 3])).sum() if RANK else 0))).backward()
    optimizer.step()
    assert table.weight.grad.is_sparse
    assert_values(table.weight.grad.to_dense(), [[0], [1], [1], [2]])
    assert_values(bias.grad, SIZE)


def test_gradients_of_other_layouts():
    layer = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
    optimizer, image = distributed(layer), torch.arange(8.0).view(1, 2, 2, 2)
    layer(RANK * image).sum().backward()
    optimizer.step()
    assert_values(layer.weight.grad, image)


def test_gradients_can_be_slices_of_one_shared_buffer():
    model = network()
    lengths = [parameter.numel() for parameter in model.parameters()]
    slices = hvd.alloc(sum(lengths), torch.float64).split(lengths)
    for parameter, part in zip(model.parameters(), slices):
        parameter.grad = part.view_as(parameter)
    optimizer = distributed(model)
    for step in range(3):
        optimizer.zero_grad(set_to_none=False)
        loss(model, step).backward()
        optimizer.step()
    assert_same_weights(model, alone())
    assert model[0].weight.grad.data_ptr() == slices[0].data_ptr()


def test_memory_that_the_backward_pass_shares_is_not_reduced_in_place():
    weights = [nn.Parameter(torch.zeros(2)) for _ in range(2)]
    optimizer = hvd.DistributedOptimizer(SGD(weights, lr=1), op=hvd.Sum)
    (weights[0].view(1, 2) + weights[1].view(1, 2)).exp().sum().backward()
    optimizer.step()
    assert_values(torch.cat(weights), -SIZE)


def test_two_models_with_the_same_names_do_not_mix():
    models = [network(0), network(1)]
    optimizers = [distributed(model) for model in models]
    for model in models[:: -1 if RANK else 1]:
        loss(model).backward()
    for seed, (model, optimizer) in enumerate(zip(models, optimizers)):
        optimizer.step()
        assert_same_weights(model, alone(steps=1, seed=seed))


def test_optimizers_can_take_turns_on_one_model():
    model = network()
    first, second = distributed(model, groups=2), distributed(model)
    expected = network()
    for optimizer in (first, second, first):
        train(model, optimizer, steps=1)
        train(expected, SGD(expected.parameters(), lr=0.1), 1, RANKS)
    assert_same_weights(model, expected)


def test_a_dropped_optimizer_takes_its_hooks_along():
    model = network()
    distributed(model)
    for _ in range(2 * (RANK == 0)):
        loss(model).backward()
    assert_same_weights(train(model, distributed(model)), alone())


def test_only_members_of_its_process_set_reduce():
    with process_set([0, 2]) as pair, process_set([1]) as single:
        for chosen in (pair, single):
            model = network()
            train(model, distributed(model, process_set=chosen))
            assert_same_weights(model, alone(ranks=chosen.ranks if chosen.included() else [RANK]))


@pytest.mark.parametrize("kind", [SGD, LBFGS])
def test_a_closures_gradients_are_reduced(kind):
    def step(model, optimizer, ranks):
        def closure():
            optimizer.zero_grad()
            value = loss(model, 0, ranks)
            value.backward()
            return value

        optimizer.param_groups[0].update(line_search_fn="strong_wolfe", max_iter=4)
        optimizer.step(closure)

    model, expected = network(), network()
    step(model, distributed(model, kind), [RANK])
    step(expected, kind(expected.parameters(), lr=0.1), RANKS)
    assert_same_weights(model, expected)


def test_step_hooks_run_once_even_after_loading():
    model, calls = network(), []
    optimizer = distributed(model)
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    optimizer.load_state_dict(optimizer.state_dict())
    train(model, optimizer, steps=1)
    assert calls == [1]


def test_a_scheduler_from_before_the_wrapping_keeps_its_hold():
    model = network()
    plain = SGD(model.parameters(), lr=0.2)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(plain, 0.5)
    optimizer = hvd.DistributedOptimizer(plain)
    hvd.broadcast_optimizer_state(optimizer, 0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        scheduler.step()
    assert_same_weights(train(model, optimizer), alone())


def test_ranks_with_fewer_batches_can_join():
    weight = nn.Parameter(torch.zeros(1))
    optimizer = hvd.DistributedOptimizer(SGD([weight], lr=SIZE))
    for _ in range(RANK):
        optimizer.zero_grad()
        weight.backward()
        optimizer.step()
    hvd.broadcast_parameters([weight], hvd.join())
    assert_values(weight, -3)


def test_adasum_combines_the_ranks_own_steps():
    model, own, before = network(), alone(Adam, steps=1, ranks=[RANK]), network()
    optimizer = distributed(model, Adam, op=hvd.Adasum)
    train(model, optimizer, steps=1)
    for found, after, start in zip(model.parameters(), own.parameters(), before.parameters()):
        assert_close(found, start + hvd.allreduce((after - start).detach(), op=hvd.Adasum))
    with pytest.raises(AssertionError, match="Adasum"), optimizer.skip_synchronize():
        pass


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (lambda p: {"named_parameters": [("a", p[0]), ("a", p[1])]}, "more than once"),
        (lambda p: {"named_parameters": [("a", p[0])]}, "lacks 1"),
        (lambda p: {"named_parameters": p}, "tuples"),
        (lambda p: {"gradient_predivide_factor": 2.0, "op": hvd.Sum}, "op=Average"),
        (lambda p: {"backward_passes_per_step": 0}, "above 0"),
        (lambda p: {"groups": -1}, "a count"),
        (lambda p: {"groups": [p, p]}, "more than once"),
        (lambda p: {"groups": [["a"]]}, "hold parameters"),
        (lambda p: {"process_set": hvd.ProcessSet([0])}, "not registered"),
    ],
)
def test_bad_options_are_value_errors(options, words):
    parameters = list(nn.Linear(1, 1).parameters())
    with pytest.raises(ValueError, match=words):
        hvd.DistributedOptimizer(SGD(parameters, lr=1), **options(parameters))


def test_num_groups_is_deprecated_and_wrapping_twice_is_refused():
    model = network()
    with pytest.warns(DeprecationWarning):
        optimizer = distributed(model, num_groups=2)
    assert_same_weights(train(model, optimizer), alone())
    with pytest.raises(ValueError, match="only once"):
        hvd.DistributedOptimizer(optimizer)
