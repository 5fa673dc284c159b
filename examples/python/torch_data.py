"""The data and the network of the PyTorch examples."""

from __future__ import annotations

import argparse
import gzip
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

SIDE, CLASSES = 28, 10


def parse_options(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--data", type=Path, help="a folder from scripts/fetch-mnist (default: made-up images)")
    add("--epochs", type=int, default=2)
    add("--batch", type=int, default=64, help="images a step on each rank")
    return parser.parse_args()


def load(directory: Path | None, part: str) -> TensorDataset:
    """The images and labels of the part "train" or "t10k"."""
    if directory is None:
        return _made_up(8192 if part == "train" else 1024)
    images = _read(directory / f"{part}-images-idx3-ubyte.gz", header_bytes=16)
    labels = _read(directory / f"{part}-labels-idx1-ubyte.gz", header_bytes=8)
    return TensorDataset(images.view(-1, SIDE * SIDE) / 255, labels.long())


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(SIDE * SIDE, 128), nn.ReLU(), nn.Linear(128, CLASSES))


def pick_device(local_rank: int) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    torch.cuda.set_device(local_rank % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def accuracy(model: nn.Module, data: TensorDataset, device: torch.device) -> float:
    images, labels = (tensor.to(device) for tensor in data.tensors)
    with torch.no_grad():
        return float((model(images).argmax(1) == labels).float().mean())


def _read(path: Path, header_bytes: int) -> Tensor:
    if not path.is_file():
        raise SystemExit(f"there is no {path}; scripts/fetch-mnist {path.parent} gets it")
    content = bytearray(gzip.decompress(path.read_bytes()))
    return torch.frombuffer(content, dtype=torch.uint8, offset=header_bytes)


def _made_up(count: int) -> TensorDataset:
    """Noise around one pattern for each class."""
    patterns = torch.randn(CLASSES, SIDE * SIDE, generator=torch.Generator().manual_seed(0))
    noise = torch.randn(count, SIDE * SIDE, generator=torch.Generator().manual_seed(count))
    labels = torch.arange(count) % CLASSES
    return TensorDataset(0.1 * patterns[labels] + 0.3 * noise, labels)
