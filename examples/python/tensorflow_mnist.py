"""Trains on Fashion-MNIST with a gradient tape.

halay run -np 2 python tensorflow_mnist.py --data data
"""

import fashion_mnist
import keras
import tensorflow as tf

import halay.tensorflow as hvd


def main() -> None:
    parser = fashion_mnist.parser(__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    hvd.init()
    if gpus := tf.config.list_physical_devices("GPU"):
        tf.config.set_visible_devices(gpus[hvd.local_rank() % len(gpus)], "GPU")
    shard = fashion_mnist.load(options.data, "train", hvd.rank(), hvd.size())

    keras.utils.set_random_seed(hvd.rank())
    layers = [keras.layers.Dense(128, "tanh"), keras.layers.Dense(fashion_mnist.CLASSES)]
    model = keras.Sequential([keras.Input((fashion_mnist.PIXELS,)), *layers])
    hvd.broadcast_variables(model.weights, root_rank=0)
    optimizer = keras.optimizers.SGD(0.02, momentum=0.9)
    loss_of = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    def step(images: tf.Tensor, labels: tf.Tensor) -> None:
        with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
            loss = loss_of(labels, model(images, training=True))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    traced_step = tf.function(step)
    for number in range(options.steps):
        traced_step(*fashion_mnist.batch(shard, number, options.batch))

    if hvd.rank() == 0:
        images, labels = fashion_mnist.load(options.data, "t10k")
        logits = model(images)
        accuracy = (logits.numpy().argmax(1) == labels).mean()
        print(f"loss {loss_of(labels, logits):.5f}, accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
