"""Running functions as the ranks of a job on a Ray cluster, with Horovod's interface.

```python
executor = halay.ray.RayExecutor(num_workers=4)
executor.start()
results = executor.run(train, args=[0.01])
executor.shutdown()
```

`halay.ray.collective` is a back end of `ray.util.collective`, and `halay.ray.train` of Ray Train.

Workers get the driver's `HALAY_*` and `HOROVOD_*` settings, and their other variables from Ray. In
a job of fixed size they also have `HALAY_RANK`, `HALAY_SIZE`, `HALAY_LOCAL_RANK` and
`HALAY_LOCAL_SIZE`, and the same under `HOROVOD_`. The ranks connect to rank 0 at the address by
which Ray knows its node, on a port within `HALAY_PORTS` if that is set.

Each job has a fresh secret, which travels in Ray's calls and is in no command line, variable or
log.
"""

from halay.ray import ray_logger
from halay.ray._elastic import RayHostDiscovery
from halay.ray._executor import ElasticRayExecutor, RayExecutor

__all__ = ["ElasticRayExecutor", "RayExecutor", "RayHostDiscovery", "ray_logger"]
