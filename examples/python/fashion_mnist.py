"""The data and the options of the TensorFlow, Keras and JAX examples."""

from __future__ import annotations

import argparse
import gzip
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

PIXELS, CLASSES = 28 * 28, 10
Data = tuple[NDArray[np.float32], NDArray[np.int64]]


def parser(description: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    add = options.add_argument
    add("--data", type=Path, default="data", help="a folder from scripts/fetch-mnist")
    add("--batch", type=int, default=64, help="images a step on each rank")
    return options


def load(directory: Path, part: str, rank: int = 0, size: int = 1) -> Data:
    """One rank's share of the part "train" or "t10k". All are equal, so all ranks end together."""
    images = _read(directory / f"{part}-images-idx3-ubyte.gz", header_bytes=16).reshape(-1, PIXELS)
    labels = _read(directory / f"{part}-labels-idx1-ubyte.gz", header_bytes=8)
    share = slice(rank, len(labels) // size * size, size)
    return images[share] / np.float32(255), labels[share].astype(np.int64)


def batch(data: Data, step: int, size: int) -> Data:
    images, labels = data
    rows = np.arange(step * size, (step + 1) * size) % len(labels)
    return images[rows], labels[rows]


def _read(path: Path, header_bytes: int) -> NDArray[Any]:
    if not path.is_file():
        raise SystemExit(f"there is no {path}; scripts/fetch-mnist {path.parent} gets it")
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)
