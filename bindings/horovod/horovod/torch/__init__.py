"""`halay.torch`, under Horovod's name.

**Results that differ from Horovod's:**

- `gradient_predivide_factor` applies with `groups` too, where Horovod ignores it.
- `step(closure)` waits for the gradients after the closure has run, and not before.
- Clipping and `GradScaler.step` see the reduced gradients even without `synchronize()`. In Horovod
  they race with the reduction.
- With `op=Sum`, `step()` after `synchronize()` sums once, where Horovod sums again.
- With no state yet, `broadcast_optimizer_state` takes no step, and sends the options. Horovod takes
  a real step, in which weight decay moves the weights, and may send no options.
- Once the optimizer is wrapped, `broadcast_optimizer_state` matches parameters by name and not by
  position.
- `TorchState` restores a scheduler or a loss scaler in place. Horovod replaces it with a copy, and
  a scheduler's copy has lost its optimizer.
- `TorchState.restore` clears the gradients.

**Calls that fail or hang in Horovod, and work in Halay:**

- `SyncBatchNorm` on the CPU, and during a `join`, when it leaves out the joined ranks.
- A sparse gradient, or a member of `groups`, that one rank did not use. It counts as zeros.
- Two optimizers with the same parameter names, if ranks wrap the models in the same order or call
  `broadcast_optimizer_state`.
- `zero_grad(set_to_none=...)`.

**Other differences:**

- With `op=Adasum`, the optimizer steps in `step()`, after any number of passes. Horovod's steps
  during the backward pass, and counts the passes.
- An optimizer's hooks are removed when it is dropped.
- Wrapping an optimizer twice raises ValueError.
- `broadcast_parameters` and `broadcast_optimizer_state` also take a `process_set`.
"""

# With Horovod, importing the package makes its modules attributes.
import horovod.torch.compression
import horovod.torch.elastic
import horovod.torch.functions
import horovod.torch.mpi_ops
import horovod.torch.optimizer
import horovod.torch.sync_batch_norm  # noqa: F401
from halay._basics import *  # noqa: F403  (a type checker does not find these in the next line)
from halay.torch import *  # noqa: F403
