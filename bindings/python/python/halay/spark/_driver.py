"""The driver's part: one barrier stage, with a task for each rank."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import secrets
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, wait
from typing import IO, Any, TypeVar

import cloudpickle
import pyspark

from halay import _failure, _placement
from halay.exceptions import HalayError
from halay.spark._barrier_task import FAILURE, Job, run_task

Result = TypeVar("Result")

_SLOT_POLL_SECONDS = 0.1


def run(
    fn: Callable[..., Result],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int | None = None,
    start_timeout: float | None = None,
    use_mpi: bool | None = None,
    use_gloo: bool | None = None,
    extra_mpi_args: str | None = None,
    env: Mapping[str, object] | None = None,
    stdout: IO[str] | None = None,
    stderr: IO[str] | None = None,
    verbose: int = 1,
    nics: Iterable[str] | None = None,
    prefix_output_with_timestamp: bool = False,
    executable: str | None = None,
) -> list[Result]:
    """Calls `fn(*args, **kwargs)` in `num_proc` Spark tasks, and returns the results by rank.

    The job is one barrier stage, and each task runs a rank as a child process. `fn` calls `init`
    itself. If Spark gives the tasks GPUs, a rank sees the job's GPUs on its host, and
    `local_rank()` picks its own.

    - `num_proc` is by default `spark.default.parallelism`.
    - `start_timeout` is how many seconds to wait for that many free slots, and again in `init`. It
      is by default `HOROVOD_SPARK_START_TIMEOUT`, or 600.
    - `env` holds variables for the ranks, and `nics` sets `HALAY_IFACE`.
    - `executable` is the ranks' Python, which needs Halay. It is by default the task's.
    - The ranks' output goes to their executors' logs, so `stdout`, `stderr` and
      `prefix_output_with_timestamp` only cause a warning. `verbose` and the options for MPI and
      Gloo have no effect.

    If a rank fails, this raises HalayError with its traceback. The other ranks and their process
    groups are killed within a few seconds, as Spark ends their tasks. A process that has left its
    rank's process group outlives the job.
    """
    if not callable(fn):
        raise ValueError(f"fn is {fn!r}; give the function itself, and its arguments in args")
    context = pyspark.SparkContext._active_spark_context
    if context is None:
        raise HalayError("there is no SparkContext; start a SparkSession that is not Spark Connect")
    num_proc = context.defaultParallelism if num_proc is None else num_proc
    _placement.check_count("num_proc", num_proc)
    if start_timeout is None:
        start_timeout = float(os.environ.get("HOROVOD_SPARK_START_TIMEOUT") or 600)
    if stdout or stderr or prefix_output_with_timestamp:
        warnings.warn("the ranks' output goes to their executors' logs, unchanged", stacklevel=2)
    variables = _placement.job_variables(start_timeout, nics, env)
    variables.pop("HOROVOD_SPARK_START_TIMEOUT", None)
    call = cloudpickle.dumps((fn, args, kwargs or {}))
    job = Job(call, variables, secrets.token_hex(32), executable)
    results = _run_stage(context, job, num_proc, start_timeout)
    return [cloudpickle.loads(result) for _, result in sorted(results)]


def _run_stage(context: Any, job: Job, size: int, timeout: float) -> list[tuple[int, bytes]]:
    deadline, group = time.monotonic() + timeout, f"halay-{secrets.token_hex(8)}"
    fix = "lower num_proc, add executors or raise start_timeout"
    # Spark would retry a stage that is too large for ten minutes, and could not cancel it.
    while (slots := _slots(context)) < size:
        if time.monotonic() > deadline:
            raise HalayError(f"Spark has {slots} slots for {size} ranks after {timeout} s; {fix}")
        time.sleep(_SLOT_POLL_SECONDS)

    stage: Future[list[tuple[int, bytes]]] = Future()

    def collect() -> None:
        try:
            context.setJobGroup(group, "halay.spark.run", interruptOnCancel=True)
            tasks = context.parallelize(range(size), size).barrier()
            stage.set_result(tasks.mapPartitions(functools.partial(run_task, job)).collect())
        except BaseException as error:
            stage.set_exception(error)

    # A job group belongs to a thread, and the caller's is left as it is.
    pyspark.InheritableThread(collect, daemon=True).start()
    try:
        is_late = not wait([stage], max(deadline - time.monotonic(), 1)).done
        if is_late and not _has_started(context, group):
            raise HalayError(f"other jobs left Spark no {size} free slots in {timeout} s; {fix}")
        error = stage.exception()
    except BaseException:
        with contextlib.suppress(Exception):
            context.cancelJobGroup(group)
        raise
    if error is None:
        return stage.result()
    if found := re.search(FAILURE.format(rank=r"(\d+)", text="(.*?)"), str(error), re.DOTALL):
        raise _failure.blame(int(found[1]), found[2])
    reason = str(error).partition("\n\tat ")[0].split("SparkException: ", 1)[-1]
    raise HalayError(f"Spark ended the job; see its executors' logs: {reason}") from error


def _slots(context: Any) -> int:
    """How many tasks the executors can run at once. PySpark has no call of its own for it."""
    scala = context._jsc.sc()
    return int(scala.maxNumConcurrentTasks(scala.resourceProfileManager().defaultResourceProfile()))


def _has_started(context: Any, group: str) -> bool:
    tracker = context.statusTracker()
    jobs = filter(None, map(tracker.getJobInfo, tracker.getJobIdsForGroup(group)))
    stages = filter(None, (tracker.getStageInfo(stage) for job in jobs for stage in job.stageIds))
    return any(s.numActiveTasks + s.numCompletedTasks + s.numFailedTasks for s in stages)
