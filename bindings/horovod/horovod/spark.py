"""`halay.spark`, under Horovod's name.

The ranks' output stays in the executors' logs, where Horovod sends it to the driver. The
estimators, the stores, `run_elastic` and `horovod.spark.task` are absent.
"""

from halay.spark import run

__all__ = ["run"]
