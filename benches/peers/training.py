"""Trains a small model with DDP in several ways, and prints a JSON line for each run.

    python training.py gloo|halay convnet|transformer FASHION_MNIST_FOLDER WAY:SEED...

A way is none, int8 or int4 on Halay, and none, fp16 or powersgd on Gloo. The transformer predicts
the next byte of Python's language reference, which comes with Python.
"""

import importlib
import json
import math
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

import halay.torch as hvd

CONTEXT, WIDTH, POINTS = 64, 128, 15


class Convnet(nn.Sequential):
    steps, batch = 450, 32

    def __init__(self) -> None:
        super().__init__(
            *(nn.Unflatten(1, (1, 28, 28)), nn.Conv2d(1, 16, 5, 2, 2), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU(), nn.Flatten()),
            *(nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)),
        )

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)

    @staticmethod
    def data(folder: Path) -> list[tuple[Tensor, ...]]:
        sys.path.append(str(Path(__file__).parents[2] / "examples/python"))
        load = importlib.import_module("torch_data").load
        return [load(folder, part).tensors for part in ("train", "t10k")]


class Transformer(nn.Module):
    steps, batch = 300, 4

    def __init__(self) -> None:
        super().__init__()
        self.bytes, self.places = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, text: Tensor) -> Tensor:
        hidden = self.bytes(text) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return self.head(hidden).transpose(1, 2)

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=5e-3)

    @staticmethod
    def data(_: Path) -> list[tuple[Tensor, ...]]:
        """The last twentieth is held out."""
        lines = dict.fromkeys(
            " ".join(line.split()) for line in "".join(topics.values()).split("\n")
        )
        text = torch.tensor(list("\n".join(lines).encode()))
        rows = text.unfold(0, CONTEXT + 1, CONTEXT)
        return [(part[:, :-1], part[:, 1:]) for part in rows.split(len(rows) * 19 // 20 + 1)]


def train(
    kind: type[Convnet | Transformer], data: list[tuple[Tensor, ...]], way: str, seed: int
) -> dict[str, object]:
    torch.manual_seed(seed)
    network, (inputs, targets), rank = kind(), data[0], dist.get_rank()
    # One bucket: with two, PowerSGD's callbacks race, and the ranks' calls change order.
    bucket_cap_mb = 25 if way == "powersgd" else None
    model = DistributedDataParallel(network, bucket_cap_mb=bucket_cap_mb)
    optimizer = network.optimizer()
    if way == "fp16":
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif way == "powersgd":
        state = powerSGD_hook.PowerSGDState(None, 4, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    elif way != "none":
        hvd.compress(model, getattr(hvd.Compression, way))
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: min((step + 1) / 30, (1 + math.cos(math.pi * step / kind.steps)) / 2),
    )
    batches = torch.randint(len(inputs), (kind.steps, dist.get_world_size(), kind.batch))[:, rank]
    losses, seconds, began = torch.zeros(kind.steps), [], time.perf_counter()
    for step, batch in enumerate(batches):
        optimizer.zero_grad()
        loss = cross_entropy(model(inputs[batch]), targets[batch])
        loss.backward()
        optimizer.step()
        schedule.step()
        losses[step] = loss.detach()
        seconds.append(time.perf_counter() - began)
    inputs, targets = (part.tensor_split(dist.get_world_size())[rank] for part in data[1])
    with torch.no_grad():
        losses = torch.cat([losses, cross_entropy(network(inputs), targets)[None]])
    dist.all_reduce(losses)
    losses /= dist.get_world_size()
    means, stride = losses[:-1].view(POINTS, -1).mean(1).tolist(), kind.steps // POINTS
    curve = list(zip(seconds[stride - 1 :: stride], means))
    return {"way": way, "seed": seed, "held_out_loss": losses[-1].item(), "curve": curve}


def main(back_end: str, model: str, folder: str, *runs: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group(back_end)
    kind = Convnet if model == "convnet" else Transformer
    data = kind.data(Path(folder))
    for way, seed in (run.split(":") for run in runs):
        result = train(kind, data, way, int(seed))
        if dist.get_rank() == 0:
            print(json.dumps(result), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
