"""Running a function as the ranks of a job on a Spark cluster, with Horovod's interface.

results = halay.spark.run(train, args=(0.01,), num_proc=4)
"""

from halay.spark._driver import run

__all__ = ["run"]
