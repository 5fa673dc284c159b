"""Horovod's executors: their arguments, and the life of their jobs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from halay._placement import check_count, job_variables
from halay.exceptions import HalayError
from halay.ray._elastic import Discovery, ElasticJob, Plan, RayHostDiscovery
from halay.ray._fixed import FixedJob, Layout
from halay.ray._worker import Function, Setup
from halay.ray.ray_logger import Callbacks, _delivering_to

Result = TypeVar("Result")


@dataclass
class Settings:
    """What `RayExecutor.create_settings` returns."""

    timeout_s: float = 30
    """How many seconds `init` waits for all ranks."""
    placement_group_timeout_s: float = 100
    """How many seconds Ray has to find the workers' resources."""
    nics: Iterable[str] | None = None
    """The network interfaces to use, as with `HALAY_IFACE`."""
    discovery: Discovery | None = None
    """With `override_discovery=False`, what offers an elastic job its nodes.

    Its `find_available_hosts_and_slots()` returns the number of workers by node address.
    """


class RayExecutor:
    """Runs functions on Ray actors that are the ranks of one job. A node's ranks are consecutive.

    Give exactly one of these:

    - `num_workers`, for a placement group that packs the workers onto few nodes;
    - `num_hosts`, with `num_workers_per_host` on each;
    - `min_workers`, and optionally `max_workers`, for an elastic job with as many workers as fit.

    Ray reserves `cpus_per_worker` for each worker, and with `use_gpu` also `gpus_per_worker`, by
    default 1. A worker sees the job's GPUs on its node, and `local_rank()` picks its own. Inside a
    placement group, as in a trial of Ray Tune, a job of fixed size takes its workers from that
    group, unless `use_current_placement_group` is False.

    **Elastic jobs.** The driver runs `halay run` with Ray's nodes as its hosts, and `reset_limit`,
    `cooldown_range` and `elastic_timeout` become its flags. To choose the nodes yourself, give
    `override_discovery=False` and set `settings.discovery`.

    - A worker sees only the GPUs that Ray gave it, so its `local_rank()` is 0.
    - The job counts all of a node's resources as its own, and takes no placement group. A worker
      for which Ray has no room fails after `placement_group_timeout_s`.
    - There is no `run_remote` or `execute_single`, and the job ends if the driver's node is lost.
    """

    @classmethod
    def create_settings(
        cls,
        timeout_s: float = 30,
        ssh_identity_file: str | None = None,
        ssh_str: str | None = None,
        placement_group_timeout_s: float = 100,
        nics: Iterable[str] | None = None,
    ) -> Settings:
        """Returns the `Settings` for an executor. The arguments for ssh have no effect."""
        return Settings(timeout_s, placement_group_timeout_s, nics)

    def __init__(
        self,
        settings: Settings | None = None,
        num_workers: int | None = None,
        num_hosts: int | None = None,
        num_workers_per_host: int = 1,
        cpus_per_worker: float = 1,
        use_gpu: bool = False,
        gpus_per_worker: int | None = None,
        use_current_placement_group: bool = True,
        min_workers: int | None = None,
        max_workers: int | None = None,
        reset_limit: int | None = None,
        cooldown_range: Sequence[float] | None = None,
        elastic_timeout: float = 600,
        override_discovery: bool = True,
    ) -> None:
        self.settings = settings or Settings()
        if not isinstance(self.settings, Settings):
            raise ValueError(f"settings is {settings!r}; make it with create_settings")
        sizes = {"num_workers": num_workers, "num_hosts": num_hosts, "min_workers": min_workers}
        given = [name for name, size in sizes.items() if size is not None]
        if len(given) != 1:
            raise ValueError(f"give exactly one of {', '.join(sizes)}; this has {given or 'none'}")
        check_count(given[0], sizes[given[0]])
        check_count("num_workers_per_host", num_workers_per_host)
        if num_hosts is None and num_workers_per_host != 1:
            raise ValueError(f"num_workers_per_host goes with num_hosts, and not with {given[0]}")
        if min_workers is None and max_workers is not None:
            raise ValueError(f"max_workers goes with min_workers, and not with {given[0]}")
        self._needs = _needs(cpus_per_worker, use_gpu, gpus_per_worker)
        self._job: FixedJob | Plan | None = None
        self._layout: Layout | None = None
        if min_workers is None:
            bundles, strategy = num_hosts or num_workers, "STRICT_SPREAD" if num_hosts else "PACK"
            assert bundles is not None
            self._layout = Layout(
                bundles, num_workers_per_host, strategy, use_current_placement_group
            )
            return
        self._flags = _elastic_flags(
            min_workers, max_workers, reset_limit, cooldown_range, elastic_timeout
        )
        if override_discovery:
            gpus = gpus_per_worker or 1
            self.settings.discovery = RayHostDiscovery(use_gpu, cpus_per_worker, gpus)

    def start(
        self,
        executable_cls: Callable[..., object] | None = None,
        executable_args: Sequence[Any] | None = None,
        executable_kwargs: Mapping[str, Any] | None = None,
        extra_env_vars: Mapping[str, object] | None = None,
    ) -> None:
        """Starts the workers, with `extra_env_vars` in their environment.

        Each worker makes an object of `executable_cls` from `executable_args` and
        `executable_kwargs`, which `execute` passes to its function. The workers of an elastic job
        start with each call instead.
        """
        if self._job is not None:
            raise HalayError("the executor has been started already; call shutdown first")
        settings = self.settings
        variables = job_variables(settings.timeout_s, settings.nics, extra_env_vars)
        executable = _bind(executable_cls or (lambda: None), executable_args, executable_kwargs)
        setup, timeout = Setup(variables, executable), settings.placement_group_timeout_s
        if self._layout is not None:
            self._job = FixedJob()
            with self._fixed_job("start") as job:
                job.start(self._layout, self._needs, timeout, setup)
        elif settings.discovery is None:
            raise ValueError("override_discovery is False, so set settings.discovery")
        else:
            self._job = Plan(self._flags, settings.discovery, self._needs, timeout, setup)

    def execute(
        self, fn: Callable[[Any], Result], callbacks: Callbacks | None = None
    ) -> list[Result]:
        """Calls `fn` with the worker's object on every worker, and returns the results by rank.

        The driver calls each callback with whatever a worker gives to `ray_logger.log`. If the job
        fails, its workers are ended, and this raises HalayError with the traceback of the rank at
        fault.
        """
        _check_callable(fn)
        with _delivering_to(callbacks) as log_queue:
            if isinstance(self._job, Plan):
                return ElasticJob(self._job, fn, log_queue).run()
            with self._fixed_job("execute") as job:
                return job.gather(job.submit(fn, log_queue))

    def run(
        self,
        fn: Callable[..., Result],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        callbacks: Callbacks | None = None,
    ) -> list[Result]:
        """Calls `fn(*args, **kwargs)` on every worker, and is otherwise the same as `execute`."""
        return self.execute(_ignoring_executable(_bind(fn, args, kwargs)), callbacks)

    def run_remote(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """Starts what `run` would, and returns an ObjectRef for each rank at once.

        After a failure, the error comes from `ray.get`, and the workers stay until `shutdown`.
        """
        function = _ignoring_executable(_bind(fn, args, kwargs))
        with self._fixed_job("run_remote") as job:
            return job.submit(function)

    def execute_single(self, fn: Callable[[Any], Result]) -> Result:
        """Calls `fn` with the worker's object on rank 0 alone, and returns the result."""
        _check_callable(fn)
        with self._fixed_job("execute_single") as job:
            result: Result = job.gather([job.workers[0].execute.remote(fn)])[0]
            return result

    def shutdown(self) -> None:
        """Ends the workers, and frees their resources. `start` may follow."""
        job, self._job = self._job, None
        if isinstance(job, FixedJob):
            try:
                job.leave()
            finally:
                job.kill()

    @contextlib.contextmanager
    def _fixed_job(self, call: str) -> Iterator[FixedJob]:
        """After a failure, some workers may wait for ever, so all are ended."""
        job = self._job
        if job is None:
            raise HalayError("the executor is not started, or its job has failed; call start")
        if not isinstance(job, FixedJob):
            raise ValueError(f"an elastic job has no lasting workers for {call}; use run")
        try:
            yield job
        except BaseException:
            self._job = None
            job.kill()
            raise


@dataclass
class ElasticSettings(Settings):
    min_num_proc: int = 1
    max_num_proc: int | None = None
    reset_limit: int | None = None
    elastic_timeout: float = 600
    cooldown_range: Sequence[float] | None = None


class ElasticRayExecutor:
    """Horovod's older interface to `RayExecutor(min_workers=...)`."""

    @staticmethod
    def create_settings(
        min_num_proc: int = 1,
        max_num_proc: int | None = None,
        reset_limit: int | None = None,
        elastic_timeout: float = 600,
        timeout_s: float = 30,
        ssh_identity_file: str | None = None,
        nics: Iterable[str] | None = None,
        min_np: int | None = None,
        max_np: int | None = None,
        cooldown_range: Sequence[float] | None = None,
        verbose: int = 0,
    ) -> ElasticSettings:
        """Returns the settings for this executor, which mean what they do in `RayExecutor`.

        `min_num_proc` and `max_num_proc`, or `min_np` and `max_np`, bound the number of workers.
        `ssh_identity_file` and `verbose` have no effect.
        """
        return ElasticSettings(
            timeout_s=timeout_s,
            nics=nics,
            min_num_proc=min_num_proc if min_np is None else min_np,
            max_num_proc=max_num_proc if max_np is None else max_np,
            reset_limit=reset_limit,
            elastic_timeout=elastic_timeout,
            cooldown_range=cooldown_range,
        )

    def __init__(
        self,
        settings: ElasticSettings,
        use_gpu: bool = False,
        cpus_per_slot: float = 1,
        gpus_per_slot: int | None = None,
        env_vars: Mapping[str, object] | None = None,
        override_discovery: bool = True,
    ) -> None:
        if not isinstance(settings, ElasticSettings):
            raise ValueError("make the settings with ElasticRayExecutor.create_settings")
        self.settings, self._variables = settings, env_vars
        self._executor = RayExecutor(
            settings,
            cpus_per_worker=cpus_per_slot,
            use_gpu=use_gpu,
            gpus_per_worker=gpus_per_slot,
            min_workers=settings.min_num_proc,
            max_workers=settings.max_num_proc,
            reset_limit=settings.reset_limit,
            cooldown_range=settings.cooldown_range,
            elastic_timeout=settings.elastic_timeout,
            override_discovery=override_discovery,
        )

    def start(self) -> None:
        """Prepares the executor. The workers start with each `run`."""
        self._executor.start(extra_env_vars=self._variables)

    def run(
        self, worker_fn: Callable[[], Result], callbacks: Callbacks | None = None
    ) -> list[Result]:
        """Calls `worker_fn()` on every worker, and returns the results of those that finished."""
        return self._executor.run(worker_fn, callbacks=callbacks)


def _needs(cpus: float, use_gpu: bool, gpus: int | None) -> dict[str, float]:
    if not isinstance(cpus, (int, float)) or not cpus > 0:
        raise ValueError(f"cpus_per_worker is {cpus!r}; give a number above 0")
    if not use_gpu:
        if gpus:
            raise ValueError("gpus_per_worker needs use_gpu=True")
        return {"CPU": cpus}
    gpus = 1 if gpus is None else gpus
    check_count("gpus_per_worker", gpus)
    return {"CPU": cpus, "GPU": gpus}


def _elastic_flags(
    least: int,
    most: int | None,
    reset_limit: int | None,
    cooldown: Sequence[float] | None,
    timeout: float,
) -> list[str]:
    """For `halay run`."""
    flags = [f"--min-np={least}", f"--elastic-timeout={timeout}"]
    if most is not None:
        check_count("max_workers", most)
        if most < least:
            raise ValueError(f"max_workers is {most}; give min_workers, which is {least}, or more")
        flags.append(f"--max-np={most}")
    if reset_limit is not None:
        flags.append(f"--reset-limit={reset_limit}")
    if cooldown is not None:
        if len(cooldown) != 2 or not 0 <= cooldown[0] <= cooldown[1]:
            raise ValueError(f"cooldown_range is {cooldown!r}; give the least and most seconds")
        flags += ["--blacklist-cooldown-range", *map(str, cooldown)]
    return flags


def _check_callable(function: object) -> None:
    if not callable(function):
        raise ValueError(f"{function!r} cannot be called; give the function or class itself")


def _bind(
    function: Callable[..., Any], args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None
) -> Callable[[], Any]:
    _check_callable(function)
    return functools.partial(function, *(args or ()), **(kwargs or {}))


def _ignoring_executable(call: Callable[[], Any]) -> Function:
    return lambda _: call()
