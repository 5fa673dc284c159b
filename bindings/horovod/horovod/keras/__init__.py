"""`halay.keras`, under Horovod's name.

It differs from Horovod in these ways, and on TensorFlow in those of `horovod.tensorflow`:

- It takes Keras 2.15 or later, and Keras 3. Keras in a TF1 session is refused, and
  `broadcast_global_variables` raises RuntimeError; use the callback.
- The arguments are those of Horovod's `horovod.tensorflow.keras`. Its `horovod.keras` has fewer,
  some of them in another order.
- `device_dense`, `device_sparse`, `device` and `backend` have no effect. `groups` and `num_groups`
  are only checked.
- `DistributedOptimizer` keeps the optimizer's class and copies its state, so `from_config` gives an
  ordinary optimizer. Horovod makes a subclass with fresh state.
- `apply_gradients` combines gradients from a plain tape, which Horovod leaves uncombined.
- With `backward_passes_per_step`, Adam counts updates. In Horovod it counts each pass as a step.
- `fit` with uneven data, followed by `join`, is refused.
- `SyncBatchNormalization` weights ranks by their rows and not equally, and takes masks.
- `BroadcastGlobalVariablesCallback` sends before the first batch of each `fit`. Horovod's sends
  once, after the first batch that it sees.
- `MetricAverageCallback` averages each metric over the ranks that have it. Horovod's needs the same
  metrics on all ranks.
- `momentum_correction` scales the velocities of SGD and RMSprop once, where Horovod scales the
  coefficient for one batch. The step is the same, except under Nesterov momentum.
- `BestModelCheckpoint` also takes `filepath` as an argument.
- `CommitStateCallback` leaves the commit after an epoch's last batch to the end of the epoch.
- `UpdateBatchStateCallback` keeps the number of finished batches, and not the last batch's index.
- `KerasState` builds the optimizer, where Horovod's needs a step to create the optimizer's
  variables. Restoring or syncing drops the passes of an unfinished step.
"""

# With Horovod, importing the package makes its modules attributes.
import horovod.keras.callbacks
import horovod.keras.elastic  # noqa: F401
from halay.keras import *  # noqa: F403
