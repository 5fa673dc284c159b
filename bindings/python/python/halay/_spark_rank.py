"""What a Spark task starts: `python -m halay._spark_rank CALL OUTCOME`, which are files.

It lies outside `halay.spark`, so that the rank's Python needs no PySpark.
"""

from __future__ import annotations

import os
import pickle
import sys
from pathlib import Path

import cloudpickle

from halay import _failure


def main(call: str, outcome: str) -> None:
    try:
        function, args, kwargs = cloudpickle.loads(Path(call).read_bytes())
        result = cloudpickle.dumps(function(*args, **kwargs))
    except Exception as error:
        Path(outcome).write_bytes(pickle.dumps(_failure.end_job(error)))
        # A normal exit would wait for the function's threads and children.
        os._exit(1)
    Path(outcome).write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
