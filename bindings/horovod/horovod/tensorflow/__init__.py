"""`halay.tensorflow`, under Horovod's name.

It differs from Horovod in these ways:

- It needs TensorFlow 2.15 or later, where Horovod takes 1.15. `horovod.tensorflow.data` is absent.
- XLA cannot compile a call. Horovod can compile an allreduce on a GPU.
- Saved graphs hold Halay's operations, so neither library loads the other's.
- In a `tf.function`, a call whose result is unused runs, where Horovod's is pruned.
- Calls with no name match by their order in the function or graph. Horovod names them after their
  input.
- `halay.tensorflow` lists the arguments that have no effect. `groups` and `num_groups` are checked,
  and have no effect either.
- `broadcast_` and `inplace=True` assign a copy, where Horovod writes into the variable's memory.
- A gradient that is None on some ranks only fails as a mismatch, where Horovod stalls.
- Ranks outside the `process_set` of a tape or optimizer keep their own gradients, as in Horovod.
  Any other call raises ValueError on such ranks.
- `DistributedGradientTape` wraps the tape, and is not a subclass of it. Its `gradient` takes any
  structure of sources, and `unconnected_gradients`.
- `TensorFlowState` always syncs its variables, where Horovod's does so only in a session. Restoring
  or syncing drops the passes of an unfinished step.
"""

import halay.tensorflow as _halay

# With Horovod, importing the package makes its modules attributes.
import horovod.tensorflow.compression
import horovod.tensorflow.elastic
import horovod.tensorflow.functions
import horovod.tensorflow.mpi_ops  # noqa: F401
from halay.tensorflow import *  # noqa: F403
from horovod.tensorflow.util import _executing_eagerly as _executing_eagerly

__getattr__ = _halay.__getattr__
