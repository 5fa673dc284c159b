"""`fit` in an elastic job, with the Keras that the environment selects."""

import json

from jobs import launch_code

PROGRAM = """
    import json, os, signal, sys, time
    from pathlib import Path
    import numpy as np
    import halay.keras as hvd
    keras = __import__("tf_keras" if os.environ.get("TF_USE_LEGACY_KERAS") else "keras")

    hvd.init()
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.05, 0.5)), "mse")
    state = hvd.elastic.KerasState(model, epoch=0, batch=0, sizes=[])
    killed = Path(sys.argv[1])

    def upset(batch, logs):
        if state.sizes[-1:] != [hvd.size()]:
            state.sizes.append(hvd.size())
        if (hvd.rank(), state.epoch, batch) == (0, 1, 2) and not killed.exists():
            killed.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    @hvd.elastic.run
    def train(state):
        x = np.linspace(-1, 1, 10)[:, None]
        callbacks = [
            keras.callbacks.LambdaCallback(on_train_batch_begin=upset),
            hvd.elastic.UpdateEpochStateCallback(state),
            hvd.elastic.UpdateBatchStateCallback(state),
            hvd.elastic.CommitStateCallback(state),
        ]
        while state.epoch < 4:
            model.fit(x, 3 * x + hvd.rank(), 2, verbose=0, callbacks=callbacks)
            # The survivor waits here for the newcomer.
            while state.epoch == 2 and hvd.size() == 1:
                time.sleep(0.05)
                state.commit()

    train(state)
    weights = [weight.numpy().item() for weight in model.weights]
    print(json.dumps([int(model.optimizer.iterations.numpy()), state.sizes, weights]))
"""


def test_fit_outlives_rank_0_and_takes_in_a_newcomer(tmp_path):
    flags = ["--min-np", "1", "-H", "localhost:2", "--blacklist-cooldown-range", "1", "1"]
    lines = launch_code(2, PROGRAM, tmp_path / "killed", flags=flags).stdout.splitlines()
    first, second = (json.loads(line.partition(" ")[2]) for line in lines)
    assert first == second
    assert first[:2] == [4 * 5, [2, 1, 2]]
