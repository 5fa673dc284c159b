"""`halay.ray`, under Horovod's name.

It differs from Horovod in these ways:

- A failed call ends the workers.
- `callbacks` work in all jobs, and not only in elastic ones.
- An elastic worker sees the GPUs that Ray gave it, so its `local_rank()` is 0. In Horovod it sees
  the first few of its node.
- `BaseHorovodWorker`, the strategies and the adapters are absent.
- Arguments for ssh have no effect.
"""

from halay.ray import ElasticRayExecutor, RayExecutor
from horovod.ray import ray_logger

__all__ = ["ElasticRayExecutor", "RayExecutor", "ray_logger"]
