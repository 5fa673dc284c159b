"""Trains a small network on Fashion-MNIST with a parameter server. It needs only NumPy.

    scripts/fetch-mnist data
    halay run -np 5 python mnist_parameter_server.py --data data --servers 2 --mode asynchronous

With TF_CONFIG, start it once for each task, in any order: the ps tasks serve.
"""

from __future__ import annotations

import argparse
import gzip
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import halay.ps

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]
PIXELS, HIDDEN, CLASSES = 28 * 28, 128, 10


def main() -> None:
    options = parse_arguments()
    random = np.random.default_rng(0)
    variables = [
        (random.standard_normal((PIXELS, HIDDEN)) * (2 / PIXELS) ** 0.5).astype(np.float32),
        np.zeros(HIDDEN, np.float32),
        (random.standard_normal((HIDDEN, CLASSES)) * (1 / HIDDEN) ** 0.5).astype(np.float32),
        np.zeros(CLASSES, np.float32),
    ]
    role = halay.ps.start(
        variables,
        options.learning_rate,
        momentum=options.momentum,
        mode=options.mode,
        staleness=options.staleness,
        servers=options.servers,
    )
    if isinstance(role, halay.ps.Server):
        print(f"served {role.wait().updates} updates")
        return

    with role as worker:
        images, labels = load(options.data, "train")
        steps = len(labels) // (options.batch_size * worker.workers)
        for epoch in range(options.epochs):
            # All workers shuffle alike, and each takes its own part of every step.
            order = random.permutation(len(labels))[: steps * worker.workers * options.batch_size]
            batches = order.reshape(steps, worker.workers, options.batch_size)[:, worker.index]
            for step, batch in enumerate(batches, epoch * steps):
                worker.learning_rate = options.learning_rate * (1 - step / (options.epochs * steps))
                worker.step(gradients(variables, images[batch], labels[batch]))
        worker.finish(pull=worker.index == 0)

    if worker.index == 0:
        images, labels = load(options.data, "t10k")
        guesses = forward(variables, images)[-1].argmax(axis=1)
        print(f"test accuracy {np.mean(guesses == labels):.4f}")


def forward(variables: list[Floats], images: Bytes) -> list[Floats]:
    """Each layer's values."""
    weights_1, bias_1, weights_2, bias_2 = variables
    inputs = images.astype(np.float32) / np.float32(255)
    hidden = np.maximum(inputs @ weights_1 + bias_1, 0)
    return [inputs, hidden, hidden @ weights_2 + bias_2]


def gradients(variables: list[Floats], images: Bytes, labels: Bytes) -> list[Floats]:
    """Of the mean cross-entropy."""
    inputs, hidden, logits = forward(variables, images)
    outer = np.exp(logits - logits.max(axis=1, keepdims=True))
    outer /= outer.sum(axis=1, keepdims=True)
    outer[np.arange(len(labels)), labels] -= 1
    outer /= len(labels)
    inner = (outer @ variables[2].T) * (hidden > 0)
    return [inputs.T @ inner, inner.sum(axis=0), hidden.T @ outer, outer.sum(axis=0)]


def load(folder: Path, part: str) -> tuple[Bytes, Bytes]:
    def read(name: str, header_bytes: int) -> Bytes:
        data = gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(data, np.uint8, offset=header_bytes)

    labels = read("labels-idx1", 8)
    return read("images-idx3", 16).reshape(len(labels), PIXELS), labels


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Fashion-MNIST with a parameter server.")
    parser.add_argument("--data", type=Path, default="data", help="from scripts/fetch-mnist")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=64, help="for each worker")
    parser.add_argument("--learning-rate", type=float, default=0.1)
    parser.add_argument("--momentum", type=float, default=0.5)
    parser.add_argument("--mode", choices=["synchronous", "asynchronous"])
    parser.add_argument("--staleness", type=int, help="steps that a worker may be ahead")
    parser.add_argument("--servers", type=int, help="ranks that only serve")
    options = parser.parse_args()
    if min(options.epochs, options.batch_size) < 1:
        parser.error("--epochs and --batch-size are 1 or more")
    return options


if __name__ == "__main__":
    main()
