"""Horovod's interface for PyTorch 2.1 and later.

```python
import halay.torch as hvd

hvd.init()
optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
hvd.broadcast_parameters(model.state_dict(), root_rank=0)
```

Importing it also registers the `torch.distributed` back end named "halay". The documentation of the
`halay` package has the rules that all calls follow. A call on a CUDA tensor is ordered with
PyTorch's current stream, as `docs/gpu.md` describes.

## Gradients of collectives

The calls that wait and are not in place are differentiable. The rules are Horovod's, which are not
all the textbook adjoints. From the gradient of a call's result, its input gets:

| Call | The input's gradient |
|---|---|
| `allreduce` | the same allreduce |
| `allgather` | this rank's rows of the average |
| `broadcast` | the average on the root, and zeros elsewhere |
| `alltoall` | the rows, sent back to where they came from |
| `reducescatter` | the allgather, times both scale factors, and for `Sum` times the size |
"""

import torch as _torch

from halay import _basics
from halay._basics import *  # noqa: F403
from halay._eager import poll, synchronize
from halay._exchanges import Exchanges, barrier, join
from halay._objects import allgather_object, broadcast_object
from halay._reductions import Reductions
from halay.torch import elastic
from halay.torch._autograd import Differentiable
from halay.torch._batch_norm import SyncBatchNorm
from halay.torch._broadcasts import broadcast_optimizer_state, broadcast_parameters
from halay.torch._optimizer import DistributedOptimizer
from halay.torch._sparse import sparse_allreduce_async
from halay.torch._tensors import TENSORS, Compression, alloc

__all__ = [
    "Compression",
    "DistributedOptimizer",
    "SyncBatchNorm",
    "allgather",
    "allgather_async",
    "allgather_object",
    "alloc",
    "allreduce",
    "allreduce_",
    "allreduce_async",
    "allreduce_async_",
    "alltoall",
    "alltoall_async",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_async",
    "broadcast_async_",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "elastic",
    "grouped_allgather",
    "grouped_allgather_async",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "grouped_reducescatter",
    "grouped_reducescatter_async",
    "join",
    "poll",
    "reducescatter",
    "reducescatter_async",
    "sparse_allreduce_async",
    "synchronize",
]
__all__ += _basics.__all__

# The forms that wait and are not in place have gradients.
_reductions, _exchanges = Reductions(Differentiable()), Exchanges(Differentiable())

allreduce = _reductions.allreduce
grouped_allreduce = _reductions.grouped_allreduce
reducescatter = _reductions.reducescatter
grouped_reducescatter = _reductions.grouped_reducescatter
allgather = _exchanges.allgather
grouped_allgather = _exchanges.grouped_allgather
broadcast = _exchanges.broadcast
alltoall = _exchanges.alltoall

_reductions, _exchanges = Reductions(TENSORS), Exchanges(TENSORS)

allreduce_ = _reductions.allreduce_
allreduce_async = _reductions.allreduce_async
allreduce_async_ = _reductions.allreduce_async_
grouped_allreduce_ = _reductions.grouped_allreduce_
grouped_allreduce_async = _reductions.grouped_allreduce_async
grouped_allreduce_async_ = _reductions.grouped_allreduce_async_
reducescatter_async = _reductions.reducescatter_async
grouped_reducescatter_async = _reductions.grouped_reducescatter_async
allgather_async = _exchanges.allgather_async
grouped_allgather_async = _exchanges.grouped_allgather_async
broadcast_ = _exchanges.broadcast_
broadcast_async = _exchanges.broadcast_async
broadcast_async_ = _exchanges.broadcast_async_
alltoall_async = _exchanges.alltoall_async

if _torch.distributed.is_available():
    from halay.torch import distributed as _distributed
    from halay.torch.distributed._compress import compress as compress

    __all__ += ["compress"]
    _distributed.register()
