"""Running a function as the ranks of a job on a Spark cluster, with Horovod's interface.

```python
results = halay.spark.run(train, args=(0.01,), num_proc=4)
```

The ranks get their settings, their variables and a fresh secret as those of `halay.ray` do, but
through Spark's tasks.
"""

from halay.spark._driver import run

__all__ = ["run"]
