"""An elastic job, in which `halay run` decides the membership and Ray supplies the workers.

The launcher runs beside the driver. Its discovery script and its login command are hooks that the
driver answers: the first with Ray's nodes, and the second with a `Login` actor, whose shell becomes
the node's agent. Each process that the agent starts is a hook too, and stands for a `Worker` actor.
The actor joins the job with that process's variables, and when either ends, so does the other.
"""

from __future__ import annotations

import contextlib
import os
import shlex
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import ray

from halay import _failure, _launch, _lifeline, _placement
from halay.exceptions import HalayError
from halay.ray._hook import HookServer, Request
from halay.ray._login import WORKER_COMMAND, LoginActor
from halay.ray._worker import Function, Setup, WorkerActor, naming


class Discovery(Protocol):
    def find_available_hosts_and_slots(self) -> Mapping[str, int]: ...


class RayHostDiscovery:
    """Offers an elastic job all of Ray's living nodes, each with as many workers as it can hold."""

    def __init__(
        self, use_gpu: bool = False, cpus_per_worker: float = 1, gpus_per_worker: int = 1
    ) -> None:
        self._needs = {"CPU": cpus_per_worker} | ({"GPU": gpus_per_worker} if use_gpu else {})

    def find_available_hosts_and_slots(self) -> dict[str, int]:
        """Returns the number of workers for each node, by Ray's address of the node."""
        slots: dict[str, int] = {}
        for node in ray.nodes():
            has, address = node["Resources"], node["NodeManagerAddress"]
            room = min(int(has.get(name, 0) / each) for name, each in self._needs.items())
            if node["Alive"] and room:
                slots[address] = slots.get(address, 0) + room
        return slots


class Plan(NamedTuple):
    flags: list[str]
    discovery: Discovery
    # Each worker's resources, and the seconds that Ray has to find them.
    needs: dict[str, float]
    placement_timeout: float
    setup: Setup


class ElasticJob:
    """One call of a function."""

    def __init__(self, plan: Plan, function: Function, log_queue: object) -> None:
        self._plan, self._function, self._log_queue = plan, ray.put(function), log_queue
        self._addresses: dict[str, str] = {}
        self._results: dict[tuple[int, int], Any] = {}
        self._failure: HalayError | None = None
        # The workers that the launcher has ended.
        self._stopped: set[int] = set()
        self._lock = threading.Lock()
        # None once the job is over.
        self._actors: set[Any] | None = set()

    def run(self) -> list[Any]:
        with contextlib.ExitStack() as stack:
            stack.callback(self._kill_all)
            discovery = stack.enter_context(contextlib.closing(HookServer(self._list_hosts)))
            logins = stack.enter_context(contextlib.closing(HookServer(self._log_in)))
            command = [_launch.find_command(), "run", *self._plan.flags]
            command += [f"--host-discovery-script={shlex.join(discovery.command)}"]
            command += [f"--rsh={shlex.join(logins.command)}", *WORKER_COMMAND]
            status, verdict = self._launch(command)
            if status != 0:
                cause = f"\nThe last failure: {self._failure}" if self._failure else ""
                rank = self._failure.rank if self._failure else None
                raise _failure.blame(rank, f"the elastic job failed: {verdict}{cause}")
        return [self._results[place] for place in sorted(self._results)]

    def _launch(self, command: list[str]) -> tuple[int, str]:
        """Returns the launcher's status and its last remark."""
        # It would pass any other variables on to the nodes, which have their own from Ray.
        settings = self._plan.setup.variables.items()
        env = {name: value for name, value in settings if name.startswith(("HALAY_", "HOROVOD_"))}
        env |= {name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ}
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        remark = ""
        with _lifeline.process_group(command, "TERM", env=env, cwd="/", **output) as launcher:
            for data in launcher.stdout or ():
                # Its advice is for logins over ssh.
                line = data.decode(errors="replace").rstrip().replace("its sshd", "its raylet")
                print(line, file=sys.stderr, flush=True)
                remark = line.removeprefix("halay: ") if line.startswith("halay: ") else remark
            return launcher.wait(), remark

    def _list_hosts(self, request: Request) -> None:
        for address, slots in self._plan.discovery.find_available_hosts_and_slots().items():
            # The launcher would not log in to an address of its own host.
            alias = f"ray-{address.replace(':', '-')}"
            self._addresses[alias] = address
            request.stdout.write(f"{alias}:{slots}\n".encode())
        request.stdout.flush()
        request.exit(0)

    def _log_in(self, request: Request) -> None:
        address = self._addresses[request.arguments[0]]
        with contextlib.ExitStack() as stack:
            login = stack.enter_context(self._actor(LoginActor, address))
            stdin = os.dup(request.stdin.fileno())
            threading.Thread(target=_feed, args=[stdin, login], daemon=True).start()
            workers = {}
            while event := ray.get(login.next_event.remote()):
                kind, detail = event
                if kind == "output":
                    request.stdout.write(detail)
                    request.stdout.flush()
                elif kind == "start":
                    needs = self._plan.needs
                    resources = {"num_cpus": needs["CPU"], "num_gpus": needs.get("GPU", 0)}
                    actor = stack.enter_context(self._actor(WorkerActor, address, **resources))
                    workers[int(detail["HALAY_WORKER"])] = actor
                    arguments = login, actor, address, detail
                    threading.Thread(target=self._work, args=arguments, daemon=True).start()
                else:
                    self._stopped.add(detail)
                    ray.kill(workers.pop(detail))
        request.exit(0)

    def _work(self, login: Any, actor: Any, address: str, given: dict[str, str]) -> None:
        plan, worker = self._plan, int(given["HALAY_WORKER"])
        who, status, complaint = f"worker {worker} ({address})", 0, ""
        variables = plan.setup.variables | {
            name: value for name, value in given.items() if name in _placement.OF_OTHER_JOBS
        }
        if "GPU" in plan.needs:
            # Scripts pick a GPU by it, and Ray shows a worker only its own.
            variables["HALAY_LOCAL_RANK"] = "0"
        try:
            with naming(who):
                started = actor.export.remote(variables)
                if not ray.wait([started], timeout=plan.placement_timeout)[0]:
                    raise HalayError(
                        f"Ray found no {plan.needs} for {who} within {plan.placement_timeout} s; "
                        "end other work there, or raise placement_group_timeout_s"
                    )
                ray.get(actor.create_executable.remote(plan.setup.executable))
                result = ray.get(actor.execute.remote(self._function, self._log_queue))
                rank = ray.get(actor.leave.remote())
            self._results[worker if rank is None else rank, worker] = result
        except Exception as error:
            status, complaint = 1, str(error)
            failure = error if isinstance(error, HalayError) else HalayError(f"{who}: {error!r}")
            says_less = self._failure and _failure.may_follow_from_another(failure)
            if worker not in self._stopped and not says_less:
                self._failure = failure
        login.report_exit.remote(worker, status, complaint)

    @contextlib.contextmanager
    def _actor(self, kind: Any, address: str, **resources: float) -> Iterator[Any]:
        on_node = {"resources": {f"node:{address}": 0.001}, "scheduling_strategy": "DEFAULT"}
        with self._lock:
            if self._actors is None:
                raise HalayError("the job is over")
            actor = kind.options(**on_node, **resources).remote()
            self._actors.add(actor)
        try:
            yield actor
        finally:
            with self._lock:
                if self._actors is not None:
                    self._actors.remove(actor)
                    ray.kill(actor)

    def _kill_all(self) -> None:
        with self._lock:
            actors, self._actors = self._actors or (), None
        for actor in actors:
            ray.kill(actor)


def _feed(stdin: int, login: Any) -> None:
    """Carries what the launcher writes, in order, up to its end."""
    with os.fdopen(stdin, "rb", 0) as stream, contextlib.suppress(ray.exceptions.RayError):
        while data := stream.read(1 << 16):
            ray.get(login.write.remote(data))
        login.write.remote(b"")
