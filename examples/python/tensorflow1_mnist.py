"""Trains on Fashion-MNIST in the style of TensorFlow 1. A second run resumes from the checkpoint.

mpirun -np 2 python tensorflow1_mnist.py --data data
"""

import fashion_mnist
import tensorflow.compat.v1 as tf

import halay.tensorflow as hvd


def main() -> None:
    parser = fashion_mnist.parser(__doc__)
    parser.add_argument("--steps", type=int, default=1000, help="counting those of earlier runs")
    parser.add_argument("--checkpoints", default="checkpoints", help="a folder for rank 0")
    options = parser.parse_args()
    tf.disable_v2_behavior()
    hvd.init()
    shard = fashion_mnist.load(options.data, "train", hvd.rank(), hvd.size())
    test_images, test_labels = fashion_mnist.load(options.data, "t10k")

    images = tf.placeholder(tf.float32, [None, fashion_mnist.PIXELS])
    labels = tf.placeholder(tf.int64, [None])
    logits = dense(tf.tanh(dense(images, 128, "hidden")), fashion_mnist.CLASSES, "logits")
    loss = tf.losses.sparse_softmax_cross_entropy(labels, logits)
    accuracy = tf.reduce_mean(tf.cast(tf.equal(tf.argmax(logits, 1), labels), tf.float32))
    global_step = tf.train.get_or_create_global_step()
    optimizer = hvd.DistributedOptimizer(tf.train.MomentumOptimizer(0.02, 0.9))
    train = optimizer.minimize(loss, global_step)

    test = tf.train.FinalOpsHook([loss, accuracy], {images: test_images, labels: test_labels})
    stop = tf.train.StopAtStepHook(last_step=options.steps)
    config = tf.ConfigProto()
    config.gpu_options.visible_device_list = str(hvd.local_rank())
    with tf.train.MonitoredTrainingSession(
        checkpoint_dir=options.checkpoints if hvd.rank() == 0 else None,
        hooks=[hvd.BroadcastGlobalVariablesHook(root_rank=0), stop, test],
        config=config,
    ) as session:
        first = step = session.run_step_fn(
            lambda step_context: step_context.session.run(global_step)
        )
        while not session.should_stop():
            batch = fashion_mnist.batch(shard, step, options.batch)
            session.run(train, dict(zip((images, labels), batch)))
            step += 1

    if hvd.rank() == 0:
        test_loss, test_accuracy = test.final_ops_values
        print(f"steps {first} to {step}: loss {test_loss:.5f}, accuracy {test_accuracy:.1%}")


def dense(inputs: tf.Tensor, width: int, name: str) -> tf.Tensor:
    with tf.variable_scope(name):
        initializer = tf.glorot_uniform_initializer(seed=hvd.rank())
        weights = tf.get_variable("weights", [inputs.shape[1], width], initializer=initializer)
        biases = tf.get_variable("biases", [width], initializer=tf.zeros_initializer())
    return tf.matmul(inputs, weights) + biases


if __name__ == "__main__":
    main()
