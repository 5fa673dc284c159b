"""What the workers run."""

import os
import signal
import socket
import subprocess
from pathlib import Path

import numpy as np

import halay.numpy as hvd

STEPS = 60


def train(victim=None):
    """The elastic worker of the number `victim` is killed halfway, between two commits."""
    import horovod.torch as hvd
    import torch

    hvd.init()
    torch.manual_seed(hvd.rank())
    model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())

    @hvd.elastic.run
    def run(state):
        while state.step < STEPS:
            batch = torch.randn(64, 4, generator=torch.Generator().manual_seed(state.step))
            inputs = batch[hvd.rank() :: hvd.size()]
            optimizer.zero_grad()
            loss = (model(inputs)[:, 0] - inputs.mean(1)).square().mean()
            loss.backward()
            optimizer.step()
            state.step += 1
            if state.step == STEPS // 2 + 2 and os.environ.get("HALAY_WORKER") == str(victim):
                os.kill(os.getpid(), signal.SIGKILL)
            if state.step % 5 == 0:
                state.commit()
        return loss.item()

    loss = run(hvd.elastic.TorchState(model, optimizer, step=0))
    return {
        "weights": torch.nn.utils.parameters_to_vector(model.parameters()).tolist(),
        "loss": loss,
        "host": socket.gethostname(),
        "worker": os.environ.get("HALAY_WORKER"),
    }


def place():
    hvd.init()
    total = int(hvd.allreduce(np.array(hvd.rank() + 1), op=hvd.Sum))
    variables = [int(os.environ[f"HOROVOD_{name}"]) for name in ("RANK", "LOCAL_RANK")]
    assert variables == [hvd.rank(), hvd.local_rank()]
    found = hvd.rank(), hvd.local_rank(), hvd.cross_rank(), total
    hvd.shutdown()
    return found


def secret():
    text = Path(os.environ["HALAY_SECRET_FILE"]).read_text()
    assert text not in str(os.environ)
    return text


def fail(how, directory, children=False):
    """Rank 1 fails while rank 0 is in a call, and any others are in code that never ends."""
    hvd.init()
    started = [subprocess.Popen(["sleep", "600"]).pid] if children else []
    for pid in [os.getpid(), *started]:
        (directory / str(pid)).touch()
    hvd.barrier()
    if hvd.rank() == 1 and how == "raise":
        raise KeyError("no such shard")
    if hvd.rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    if hvd.rank() == 0:
        hvd.allreduce(np.ones(1))
    signal.pause()


def hang(directory):
    hvd.init()
    (directory / str(os.getpid())).touch()
    signal.pause()


class Collectives:
    """An actor that uses `ray.util.collective`."""

    def __init__(self):
        from halay.ray.collective import register

        register()

    def sum(self, group):
        from ray.util import collective

        value = np.ones(1)
        collective.allreduce(value, group)
        return value[0]

    def check(self, rank):
        import torch
        from ray.util import collective

        for make in (np.array, torch.tensor):
            collective.init_collective_group(2, rank, "halay")
            check_calls(collective, rank, make)
            collective.destroy_collective_group()
        return socket.gethostname()


def check_calls(collective, rank, make):
    import pytest

    ops, own = collective.types.ReduceOp, 2.0 + rank
    for op, expected in [(ops.SUM, 5), (ops.PRODUCT, 6), (ops.MIN, 2), (ops.MAX, 3)]:
        value = make([own, 1, own])
        collective.allreduce(value[::2], op=op)
        assert value.tolist() == [expected, 1, expected]
    value = make([own])
    collective.reduce(value, 1)
    assert value.tolist() == [5 if rank == 1 else own]
    collective.broadcast(value, 1)
    assert value.tolist() == [5]
    parts = [make([0.0, 0.0]), make([0.0, 0.0])]
    collective.allgather(parts, make([own, -own]))
    assert [part.tolist() for part in parts] == [[2, -2], [3, -3]]
    value = make([0.0, 0.0])
    collective.reducescatter(value, parts)
    assert value.tolist() == [2 * own, -2 * own]
    (collective.recv if rank else collective.send)(value, 1 - rank)
    assert value.tolist() == [4, -4]

    with pytest.raises(ValueError, match="make them all alike"):
        collective.allgather(parts, make([own]))
    frozen = np.array([own])
    frozen.flags.writeable = rank == 1
    collective.broadcast(frozen, 0)
    assert frozen.tolist() == [2]
    collective.barrier()
