"""Trains on Fashion-MNIST with JAX.

halay run -np 2 python jax_mnist.py --data data
"""

from typing import Any

import fashion_mnist
import jax
import jax.numpy as jnp

import halay.jax as hvd

Weights = dict[str, Any]


def predict(weights: Weights, images: Any) -> Any:
    return jnp.tanh(images @ weights["hidden"]) @ weights["out"]


def loss_of(weights: Weights, images: Any, labels: Any) -> Any:
    return -jax.nn.log_softmax(predict(weights, images))[jnp.arange(len(labels)), labels].mean()


def step(weights: Weights, images: Any, labels: Any) -> Any:
    gradients = hvd.allreduce(jax.grad(loss_of)(weights, images, labels))
    return jax.tree.map(lambda weight, gradient: weight - 0.1 * gradient, weights, gradients)


def main() -> None:
    parser = fashion_mnist.parser(__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    hvd.init()
    shard = fashion_mnist.load(options.data, "train", hvd.rank(), hvd.size())

    keys, start = jax.random.split(jax.random.key(hvd.rank())), jax.nn.initializers.glorot_normal()
    weights = {
        "hidden": start(keys[0], (fashion_mnist.PIXELS, 128)),
        "out": start(keys[1], (128, fashion_mnist.CLASSES)),
    }
    weights = hvd.broadcast(weights, root_rank=0)
    compiled_step = jax.jit(step)
    for number in range(options.steps):
        weights = compiled_step(weights, *fashion_mnist.batch(shard, number, options.batch))

    if hvd.rank() == 0:
        images, labels = fashion_mnist.load(options.data, "t10k")
        accuracy = (predict(weights, images).argmax(1) == labels).mean()
        print(f"loss {loss_of(weights, images, labels):.5f}, accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
