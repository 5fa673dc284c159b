"""Trains on Fashion-MNIST with Keras's fit, on any back end, and resumes a saved model.

halay run -np 2 python keras_mnist.py --data data
KERAS_BACKEND=torch halay run -np 2 python keras_mnist.py --data data
"""

from pathlib import Path

import fashion_mnist
import keras

import halay.keras as hvd


def main() -> None:
    parser = fashion_mnist.parser(__doc__)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--model", type=Path, default="model.keras", help="where rank 0 saves it")
    options = parser.parse_args()
    hvd.init()
    pick_gpu(hvd.local_rank())

    # Only rank 0 needs the file: the callback sends its weights and momentum to the rest.
    is_saved = hvd.rank() == 0 and options.model.exists()
    model = hvd.load_model(options.model) if is_saved else new_model()
    callbacks = [
        hvd.callbacks.BroadcastGlobalVariablesCallback(root_rank=0),
        hvd.callbacks.MetricAverageCallback(),
    ]
    if hvd.rank() == 0:
        callbacks.append(keras.callbacks.ModelCheckpoint(options.model))
    model.fit(
        *fashion_mnist.load(options.data, "train", hvd.rank(), hvd.size()),
        batch_size=options.batch,
        epochs=options.epochs,
        shuffle=False,
        callbacks=callbacks,
        verbose=2 if hvd.rank() == 0 else 0,
    )

    if hvd.rank() == 0:
        saved = keras.saving.load_model(options.model)
        test = fashion_mnist.load(options.data, "t10k")
        loss, accuracy = saved.evaluate(*test, batch_size=1000, verbose=0)
        step = int(saved.optimizer.iterations.numpy())
        print(f"step {step}: loss {loss:.5f}, accuracy {accuracy:.1%}")


def pick_gpu(local_rank: int) -> None:
    if keras.backend.backend() == "torch":
        import torch

        if torch.cuda.is_available():
            torch.cuda.set_device(local_rank % torch.cuda.device_count())
    elif keras.backend.backend() == "jax":
        import jax

        jax.config.update("jax_cuda_visible_devices", str(local_rank))
    else:
        import tensorflow as tf

        if gpus := tf.config.list_physical_devices("GPU"):
            tf.config.set_visible_devices(gpus[local_rank % len(gpus)], "GPU")


def new_model() -> keras.Model:
    keras.utils.set_random_seed(hvd.rank())
    layers = [keras.layers.Dense(128, "tanh"), keras.layers.Dense(fashion_mnist.CLASSES)]
    model = keras.Sequential([keras.Input((fashion_mnist.PIXELS,)), *layers])
    model.compile(
        optimizer=hvd.DistributedOptimizer(keras.optimizers.SGD(0.02, momentum=0.9)),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    return model


if __name__ == "__main__":
    main()
