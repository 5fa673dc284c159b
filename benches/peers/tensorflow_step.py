"""Times two workers exchanging ResNet-50's float32 gradients in TensorFlow, and prints a JSON line.

    tensorflow_step.py mirrored MIB  # MultiWorkerMirroredStrategy's sum, in packs of that size
    tensorflow_step.py ps            # a push to one parameter server over gRPC, and a pull
    tensorflow_step.py halay         # halay.tensorflow's sum
    tensorflow_step.py tape          # what DistributedGradientTape adds to a step that makes them

It starts its own processes. TensorFlow's servers listen on every interface and may look for a
cloud's metadata, so it runs only in a network namespace that has nothing but loopback.

The time is the median, over REPEATS bursts, of the slower worker's mean step. Results are checked.
"""

from __future__ import annotations

import json
import multiprocessing
import os
import secrets
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import resnet50
from loopback import free_addresses, require_only_loopback, run_to_end

WORKERS, STEPS = 2, 5
COUNTS = [count for _, count in resnet50.parameters()][::-1]

Cluster = dict[str, list[str]]
Step = Callable[[], Any]
Check = Callable[[Any, int], bool]
"""Takes the last step's result and the number of steps so far, while no worker is in a step."""


def gradients(worker: int) -> list[Any]:
    """They are small integers, so every sum is exact."""
    pattern = (np.arange(max(COUNTS)) % 61 + worker + 1).astype(np.float32)
    return [pattern[:count] for count in COUNTS]


def is_sum(tensors: Sequence[Any], times: int = 1) -> bool:
    parts = zip(tensors, *map(gradients, range(WORKERS)))
    return len(tensors) == len(COUNTS) and all(
        np.array_equal(tensor, times * sum(own)) for tensor, *own in parts
    )


def mirrored(tf: Any, cluster: Cluster, worker: int) -> tuple[Step, Check]:
    task = {"type": "worker", "index": worker}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": cluster["worker"]}, "task": task})
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    packs = tf.distribute.experimental.CommunicationOptions(bytes_per_pack=int(sys.argv[2]) << 20)
    own = list(map(tf.constant, gradients(worker)))

    def exchange() -> Any:
        return tf.distribute.get_replica_context().all_reduce("SUM", own, packs)

    return tf.function(lambda: strategy.run(exchange)), lambda sums, _: is_sum(sums)


def join(cluster: Cluster, worker: int) -> Any:
    import halay.tensorflow as hvd

    os.environ.update(HALAY_RANK=str(worker), HALAY_SIZE=str(WORKERS))
    os.environ["HALAY_COORDINATOR"] = cluster["worker"][0]
    hvd.init()
    return hvd


def halay(tf: Any, cluster: Cluster, worker: int) -> tuple[Step, Check]:
    hvd, own = join(cluster, worker), list(map(tf.constant, gradients(worker)))
    return tf.function(lambda: hvd.grouped_allreduce(own, op=hvd.Sum)), lambda sums, _: is_sum(sums)


def tape(tf: Any, cluster: Cluster, worker: int) -> tuple[Step, Check]:
    hvd = join(cluster, worker)
    step = backward(tf, worker, lambda plain: hvd.DistributedGradientTape(plain, op=hvd.Sum))
    return step, lambda sums, _: is_sum(sums)


def backward(tf: Any, worker: int, wrap: Callable[[Any], Any]) -> Step:
    """A step that makes each gradient afresh, with next to no arithmetic to hide behind."""
    weights, one = list(map(tf.Variable, gradients(worker))), tf.Variable(1.0)

    def step() -> Any:
        with tf.GradientTape() as plain:
            loss = one * tf.add_n(list(map(tf.nn.l2_loss, weights)))
        return wrap(plain).gradient(loss, weights)

    traced: Step = tf.function(step, autograph=False)
    return traced


def ps(tf: Any, cluster: Cluster, worker: int) -> tuple[Step, Check]:
    """The workers do not wait for each other. Their sessions share variables by name."""
    server = tf.distribute.Server(cluster, "worker", worker)
    with tf.Graph().as_default():
        with tf.device("/job:ps/task:0"):
            served = [tf.Variable(tf.zeros(n), name=f"served{i}") for i, n in enumerate(COUNTS)]
        with tf.device(f"/job:worker/task:{worker}"):
            own = [tf.Variable(tf.cast(tf.range(n) % 61 + worker + 1, tf.float32)) for n in COUNTS]
            copies = [tf.Variable(tf.zeros(n)) for n in COUNTS]
            pulls = [
                copy.assign(variable.assign_add(gradient), read_value=False)
                for copy, variable, gradient in zip(copies, served, own)
            ]
        session = tf.compat.v1.Session(server.target)
        session.run([each.initializer for each in own + copies + (served if worker == 0 else [])])
        step = session.make_callable(tf.group(pulls))

    def check(_: object, steps: int) -> bool:
        totals, pulled = session.run([served, copies])
        # A copy can lack only the other worker's pushes of the last burst.
        lags = zip(totals, pulled, gradients(1 - worker))
        is_fresh = all(((p <= t) & (t - p <= STEPS * other)).all() for t, p, other in lags)
        return is_fresh and is_sum(totals, steps)

    return step, check


WAYS = {way.__name__: way for way in (mirrored, halay, tape, ps)}


def work(cluster: Cluster, worker: int, barrier: Any, seconds: Any) -> None:
    import tensorflow as tf

    step, check = WAYS[sys.argv[1]](tf, cluster, worker)
    alone = backward(tf, worker, lambda plain: plain) if sys.argv[1] == "tape" else None

    def time_burst(step: Step) -> tuple[float, Any]:
        barrier.wait()
        start = time.perf_counter()
        for _ in range(STEPS):
            result = step()
        seconds[worker] = (time.perf_counter() - start) / STEPS
        barrier.wait()
        return max(seconds), result

    slowest = []
    # The first burst traces, connects and faults memory in.
    for burst in range(1 + int(os.getenv("REPEATS", "7"))):
        without = time_burst(alone)[0] if alone else 0
        each, result = time_burst(step)
        slowest.append(each - without)
        if not check(result, (burst + 1) * STEPS):
            sys.exit(f"tensorflow_step: worker {worker} has a wrong result")
    barrier.wait()
    if worker == 0:
        row = {
            "library": f"TensorFlow {tf.__version__}",
            "ranks": WORKERS,
            "bytes": 4 * sum(COUNTS),
        }
        print(json.dumps({**row, "time_us": statistics.median(slowest[1:]) * 1e6}), flush=True)


def serve(cluster: Cluster) -> None:
    import tensorflow as tf

    tf.distribute.Server(cluster, "ps", 0).join()


def main() -> None:
    way, *packs = sys.argv[1:] or [""]
    if way not in WAYS or list(map(str.isdecimal, packs)) != [True] * (way == "mirrored"):
        sys.exit(__doc__)
    require_only_loopback()
    os.environ["HALAY_SECRET"] = secrets.token_hex(16)
    server, *addresses = free_addresses(1 + WORKERS)
    cluster = {"worker": addresses, "ps": [server]}
    context = multiprocessing.get_context("spawn")
    shared = context.Barrier(WORKERS), context.Array("d", WORKERS)
    workers = [context.Process(target=work, args=(cluster, n, *shared)) for n in range(WORKERS)]
    run_to_end(workers, [context.Process(target=serve, args=(cluster,))] * (way == "ps"))


if __name__ == "__main__":
    main()
