"""Running functions as the ranks of a job on a Ray cluster, with Horovod's interface.

    executor = halay.ray.RayExecutor(num_workers=4)
    executor.start()
    results = executor.run(train, args=[0.01])
    executor.shutdown()

`halay.ray.collective` is a back end of `ray.util.collective`, and `halay.ray.train` of Ray Train.
"""

from halay.ray import ray_logger
from halay.ray._elastic import RayHostDiscovery
from halay.ray._executor import ElasticRayExecutor, RayExecutor

__all__ = ["ElasticRayExecutor", "RayExecutor", "RayHostDiscovery", "ray_logger"]
