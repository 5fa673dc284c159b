"""Trains one of Keras's image models on noise, and prints images per second.

halay run -np 2 python tensorflow_synthetic.py --model ResNet50
"""

import argparse
import statistics
import time

import keras
import tensorflow as tf

import halay.tensorflow as hvd

CLASSES = 1000


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    models = [name for name in dir(keras.applications) if name[0].isupper()]
    add("--model", default="ResNet50", choices=models, metavar="NAME", help="of keras.applications")
    add("--side", type=int, default=224, help="of an image, in pixels")
    add("--batch", type=int, default=32, help="images a step on each rank")
    add("--steps", type=int, default=10, help="in a repeat")
    add("--repeats", type=int, default=5)
    add("--fp16", action="store_true", help="send gradients in 16 bits")
    options = parser.parse_args()
    if min(options.side, options.batch, options.steps, options.repeats) < 1:
        parser.error("every number must be at least 1")
    return options


def main() -> None:
    options = parse_options()
    hvd.init()
    if gpus := tf.config.list_physical_devices("GPU"):
        tf.config.set_visible_devices(gpus[hvd.local_rank() % len(gpus)], "GPU")

    shape = (options.side, options.side, 3)
    model = getattr(keras.applications, options.model)(weights=None, input_shape=shape)
    hvd.broadcast_variables(model.weights, root_rank=0)
    optimizer = keras.optimizers.SGD(0.01)
    images = tf.random.uniform((options.batch, *shape))
    labels = tf.random.uniform((options.batch,), maxval=CLASSES, dtype=tf.int64)
    compression = hvd.Compression.fp16 if options.fp16 else hvd.Compression.none

    def step() -> tf.Tensor:
        with hvd.DistributedGradientTape(tf.GradientTape(), compression=compression) as tape:
            losses = keras.losses.sparse_categorical_crossentropy(
                labels, model(images, training=True)
            )
            loss = tf.reduce_mean(losses)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    optimizer.build(model.trainable_weights)
    traced_step = tf.function(step, autograph=False)
    traced_step()
    rates = []
    for _ in range(options.repeats):
        start = time.perf_counter()
        for _ in range(options.steps):
            loss = traced_step()
        loss.numpy()  # waits for a GPU
        seconds = float(hvd.allreduce(time.perf_counter() - start, op=hvd.Max))
        rates.append(hvd.size() * options.batch * options.steps / seconds)

    if hvd.rank() == 0:
        rate = statistics.median(rates)
        print(f"{options.model}, ranks: {hvd.size()}, batch on each: {options.batch}")
        print(f"{rate:.1f} images/s ({min(rates):.1f} to {max(rates):.1f})")


if __name__ == "__main__":
    main()
