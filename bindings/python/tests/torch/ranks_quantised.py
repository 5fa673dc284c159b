"""Quantisation, on the two hosts of scripts/lab/two-hosts."""

import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch_local_steps
from replicas import RANK, RANKS, noise
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import halay.numpy
import halay.torch as hvd

INT8, INT4, STEPS = hvd.Compression.int8, hvd.Compression.int4, 40


@pytest.fixture(autouse=True, scope="module")
def group():
    dist.init_process_group("halay")
    yield
    dist.destroy_process_group()


def errors(results, exact):
    """Of the worst result and of their mean, as shares of the greatest exact value."""
    results = torch.stack(list(results)).double()
    return [
        float((it - exact).abs().max() / exact.abs().max()) for it in (results, results.mean(0))
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("compression", "levels"), [(INT8, 120), (INT4, 6.8)])
def test_a_result_is_within_the_bound(dtype, compression, levels):
    inputs = [noise(rank, 50, 101).to(dtype) for rank in RANKS]
    exact, size = sum(it.double() for it in inputs), sum(float(it.abs().max()) for it in inputs)
    whole = hvd.allreduce(inputs[RANK], op=hvd.Sum, compression=compression)
    share = hvd.reducescatter(inputs[RANK], op=hvd.Sum, compression=compression)
    for result, expected in (whole, exact), (share, exact.chunk(2)[RANK]):
        error = (result - expected).abs().max() / size
        assert result.dtype == dtype and 0.1 / levels < error < 1 / levels + torch.finfo(dtype).eps


def test_only_a_named_call_has_feedback():
    exact, array = noise(0, 5000) + noise(1, 5000), noise(RANK, 5000).float().numpy()
    for name in None, "array":
        how = {"name": name, "op": hvd.Sum, "compression": halay.numpy.Compression.int4}
        results = (torch.from_numpy(halay.numpy.allreduce(array, **how)) for _ in range(STEPS))
        worst, of_mean = errors(results, exact)
        assert of_mean < worst / 10 if name else of_mean == pytest.approx(worst)


def test_the_casts_are_the_librarys_and_a_subclass_is_the_programs():
    class Doubling(hvd.Compression.fp16):
        decompress = staticmethod(lambda tensor, _: 2 * tensor)

    tensor = torch.tensor([1 + 2**-9, 1e6])
    assert hvd.allreduce(tensor, compression=hvd.Compression.bf16).tolist() == [1, 999424]
    assert hvd.allreduce(tensor, compression=hvd.Compression.fp16).tolist() == [1 + 2**-9, np.inf]
    assert hvd.allreduce(torch.ones(1), compression=Doubling).item() == 2
    with pytest.raises(ValueError, match="Halay's own"):
        hvd.allreduce_async(tensor, compression=Doubling)
    with pytest.raises(ValueError, match="only to a sum or average"):
        hvd.allreduce(tensor, op=hvd.Max, compression=INT8)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(70, 80), nn.Tanh(), nn.Linear(80, 90))


def gradients(model, ranks=(RANK,), scale=1.0, optimizer=None):
    model.zero_grad()
    batch = torch.cat([noise(rank, 8, 70) for rank in ranks]).float()
    (model(batch).square().mean() * scale).backward()
    if optimizer:
        optimizer.step()
    whole = [getattr(p.grad, "full_tensor", p.grad.detach)() for p in model.parameters()]
    return torch.cat([gradient.flatten() for gradient in whole]) / scale


def by_ddp():
    # Its buckets are rebuilt after the first step.
    model = DistributedDataParallel(network(), bucket_cap_mb=0.01)
    hvd.compress(model, INT4)
    return model, None


def by_fsdp():
    model = network()
    for module in model[0], model:
        fully_shard(module)
    hvd.compress(model, INT4)
    return model, None


def by_optimizer():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    return model, hvd.DistributedOptimizer(optimizer, model.named_parameters(), compression=INT4)


@pytest.mark.parametrize("wrap", [by_ddp, by_fsdp, by_optimizer])
def test_gradients_add_up_through_overflows_and_changes_of_the_loss_scale(wrap):
    (model, optimizer), exact = wrap(), gradients(network(), RANKS).double()
    for scale in 65536.0, 1.0:
        steps = (gradients(model, scale=scale, optimizer=optimizer) for _ in range(STEPS))
        worst, of_mean = errors(steps, exact)
        assert 0.01 < worst < 0.5 and of_mean < worst / 10
    assert not gradients(model, scale=[1.0, np.inf][RANK], optimizer=optimizer).isfinite().all()
    if optimizer:
        model.load_state_dict(network().state_dict())
    assert errors([gradients(model, optimizer=optimizer)], exact)[0] < 0.5


def test_compress_refuses_what_it_cannot_serve():
    gloo = dist.ProcessGroup(dist.HashStore(), 0, 1)
    gloo._register_backend(
        torch.device("cpu"), gloo.BackendType.GLOO, dist.ProcessGroupGloo(dist.HashStore(), 0, 1)
    )
    on_gloo = DistributedDataParallel(network(), process_group=gloo)
    for model, compression, cause in [
        (network(), INT8, "DistributedOptimizer"),
        (on_gloo, INT8, "not Halay's"),
        (on_gloo, hvd.Compression.none, "Compression.int8"),
    ]:
        with pytest.raises(ValueError, match=cause):
            hvd.compress(model, compression)


def test_the_example_of_local_steps_learns(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example"])
    torch_local_steps.main()
    assert RANK or float(capsys.readouterr().out.split()[-1].rstrip("%")) > 90
