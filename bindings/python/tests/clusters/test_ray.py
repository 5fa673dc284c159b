"""Ray on two hosts. Each has two CPUs and two GPUs, which are only numbers to Ray."""

import contextlib
import os
import re
import socket
import subprocess
import sys

import horovod.ray
import lab
import numpy as np
import programs
import pytest
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import halay.numpy as hvd
import halay.ray.collective
from halay import HalayError
from halay.ray import ElasticRayExecutor, RayExecutor, ray_logger

HEAD = f"{lab.ADDRESSES[0]}:6379"


@pytest.fixture(scope="module", autouse=True)
def kill_second_node(directory):
    start = ["ray", "start", "--block", "--disable-usage-stats", "--num-cpus=2", "--num-gpus=2"]
    start += [f"--object-store-memory={100 << 20}"]
    head = ["--head", "--include-dashboard=false", f"--temp-dir={directory}/ray"]
    with contextlib.ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ADDRESS", HEAD)
        patch.setenv("RAY_AUTH_TOKEN", os.urandom(16).hex())
        for host, role in enumerate([head, [f"--address={HEAD}"]]):
            command = [*start, *role, f"--node-ip-address={lab.ADDRESSES[host]}"]
            kill = stack.enter_context(lab.daemon(host, command, directory))
            lab.wait_until(lambda: lab.is_listening(lab.ADDRESSES[0], 6379))
        stack.callback(ray.shutdown)
        ray.init(HEAD, _node_ip_address=lab.ADDRESSES[0])
        lab.wait_until(lambda: ray.cluster_resources().get("CPU") == 4)
        yield kill


@pytest.fixture(autouse=True)
def nothing_is_left():
    # Not after the test, since Ray is slow to notice the node that the last one kills.
    lab.wait_until(lambda: ray.available_resources().get("CPU") == 4)
    yield
    for name in ("ray::Worker", "ray::Login", "_hook.py", "halay\0agent"):
        lab.wait_until(lambda name=name: not lab.processes("cmdline", name))


@contextlib.contextmanager
def started(*arguments, start=None, **options):
    executor = RayExecutor(*arguments, **options)
    executor.start(**start or {})
    try:
        yield executor
    finally:
        executor.shutdown()


def test_a_model_trains_as_under_halay_run(weights, directory):
    assert horovod.ray.RayExecutor is RayExecutor
    with started(RayExecutor.create_settings(timeout_s=60), num_hosts=2) as executor:
        results = executor.run(programs.train)
        secret, same = executor.run(programs.secret)
        assert secret == same and not lab.processes("cmdline", secret)
    assert [result["weights"] for result in results] == [weights] * 2
    assert sorted(result["host"] for result in results) == lab.names()
    lab.assert_no_file_has(secret, directory)


def test_workers_keep_their_executable_and_get_their_places():
    start = {
        "executable_cls": dict,
        "executable_args": [{"a": 1}],
        "executable_kwargs": {"b": 2},
        "extra_env_vars": {"NUMBER": 7, "HALAY_PORTS": "30000-30002"},
    }
    with started(num_hosts=2, num_workers_per_host=2, use_gpu=True, start=start) as executor:
        places = [(0, 0, 0, 10), (1, 1, 0, 10), (2, 0, 1, 10), (3, 1, 1, 10)]
        assert executor.run(programs.place) == places
        assert ray.get(executor.run_remote(programs.place)) == places
        executor.execute_single(lambda own: own.update(a=5))
        assert executor.execute(lambda own: own["a"] + own["b"]) == [7, 3, 3, 3]
        for variables in executor.run(lambda: dict(os.environ)):
            assert variables["NUMBER"] == "7" and variables["HALAY_COORDINATOR"].endswith(":30002")
            assert sorted(variables["CUDA_VISIBLE_DEVICES"].split(",")) == ["0", "1"]
        logged = []
        executor.run(lambda x, *, y: ray_logger.log(x * y), [2], {"y": 3}, [logged.append])
        assert logged == [6] * 4


def test_the_current_placement_group_supplies_the_workers():
    def inside():
        with started(num_workers=2) as executor:
            groups = executor.run(lambda: ray.get_runtime_context().get_placement_group_id())
            return groups, executor.run(programs.place)

    group = ray.util.placement_group([{"CPU": 2}])
    strategy = PlacementGroupSchedulingStrategy(group)
    task = ray.remote(inside).options(num_cpus=0, scheduling_strategy=strategy)
    assert ray.get(task.remote()) == ([group.id.hex()] * 2, [(0, 0, 0, 3), (1, 1, 0, 3)])
    assert ray.util.placement_group_table(group)["state"] == "CREATED"
    ray.util.remove_placement_group(group)


@pytest.mark.parametrize(
    ("how", "says"),
    [("raise", r"raised an exception:\nTraceback.*in fail.*no such shard"), ("kill", "was lost")],
)
def test_a_failure_names_its_rank_and_ends_the_workers(how, says, tmp_path):
    with started(num_workers=3) as executor:
        with pytest.raises(HalayError, match=rf"(?s)^rank 1 \(.+?\) {says}") as caught:
            executor.run(programs.fail, [how, tmp_path])
        assert caught.value.rank == 1
        lab.wait_until(lambda: all(lab.has_ended(path.name) for path in tmp_path.iterdir()))
        with pytest.raises(HalayError, match="call start"):
            executor.run(programs.place)


def test_a_job_that_does_not_fit_is_refused():
    executor = RayExecutor(RayExecutor.create_settings(placement_group_timeout_s=0.2), num_hosts=3)
    with pytest.raises(HalayError, match=r"no room within 0\.2 s for 3 of 3 workers"):
        executor.start()
    assert {group["state"] for group in ray.util.placement_group_table().values()} == {"REMOVED"}


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({}, "exactly one of"),
        ({"num_workers": 2, "min_workers": 1}, "exactly one of"),
        ({"num_workers": 0}, "num_workers is 0"),
        ({"num_hosts": "2"}, "num_hosts is '2'"),
        ({"settings": 2}, "create_settings"),
        ({"num_workers": 2, "num_workers_per_host": 2}, "goes with num_hosts"),
        ({"num_workers": 2, "max_workers": 2}, "goes with min_workers"),
        ({"min_workers": 3, "max_workers": 2}, "max_workers is 2"),
        ({"min_workers": 1, "cooldown_range": [5, 1]}, "cooldown_range"),
        ({"min_workers": 1, "override_discovery": False}, "settings.discovery"),
        ({"num_workers": 1, "cpus_per_worker": 0}, "cpus_per_worker is 0"),
        ({"num_workers": 1, "gpus_per_worker": 1}, "use_gpu=True"),
        ({"num_workers": 1, "start": {"extra_env_vars": {"HALAY_RANK": 1}}}, "sets HALAY_RANK"),
    ],
)
def test_bad_arguments_are_refused(options, says):
    with pytest.raises(ValueError, match=says), started(**options):
        pass


def test_a_killed_worker_is_replaced_and_no_step_changes(weights):
    options = {"min_workers": 2, "cpus_per_worker": 2, "cooldown_range": [0.1, 0.1]}
    with started(**options) as executor:
        with pytest.raises(ValueError, match="use run"):
            executor.run_remote(programs.train)
        results = executor.run(programs.train, [0])
    assert sorted(result["worker"] for result in results) == ["1", "2"]
    assert sorted(result["host"] for result in results) == lab.names()
    assert [result["weights"] for result in results] == [weights] * 2


def test_an_elastic_job_that_fails_everywhere_gives_the_traceback():
    def load():
        raise KeyError("no such shard")

    executor = ElasticRayExecutor(ElasticRayExecutor.create_settings(max_np=1))
    executor.start()
    with pytest.raises(HalayError, match=r"(?s)worker 0 .*Traceback.*in load.*no such shard"):
        executor.run(load)


def test_an_elastic_job_ends_with_its_driver(tmp_path):
    code = (
        "import halay.ray, pathlib, programs, sys;"
        "executor = halay.ray.RayExecutor(min_workers=1, max_workers=1); executor.start();"
        "executor.run(programs.hang, [pathlib.Path(sys.argv[1])])"
    )
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], cwd=lab.HERE) as driver:
        try:
            lab.wait_until(lambda: any(tmp_path.iterdir()))
            assert lab.processes("cmdline", "--rsh=")
        finally:
            driver.kill()
    lab.wait_until(lambda: not lab.processes("cmdline", "--rsh="))


def test_every_call_of_ray_util_collective():
    actors = [ray.remote(num_cpus=2)(programs.Collectives).remote() for _ in range(2)]
    try:
        checks = [actor.check.remote(rank) for rank, actor in enumerate(actors)]
        assert sorted(ray.get(checks, timeout=lab.PATIENCE)) == lab.names()

        halay.ray.collective.register()
        ray.util.collective.create_collective_group(actors, 2, [0, 1], "halay", "declared")
        assert ray.get([actor.sum.remote("declared") for actor in actors]) == [2, 2]
        ray.kill(actors[1])
        with pytest.raises(HalayError, match="rank 1"):
            ray.get(actors[0].sum.remote("declared"), timeout=lab.PATIENCE)
    finally:
        for actor in actors:
            ray.kill(actor)


def test_the_example_of_ray_train():
    example = [sys.executable, lab.ROOT / "examples/python/ray_train.py", "--epochs=1"]
    job = subprocess.run(example, capture_output=True, text=True, timeout=180)
    output = job.stdout + job.stderr
    found = re.search(r"accuracy ([\d.]+)% on 2 ranks of halay", output)
    assert job.returncode == 0 and found and float(found[1]) > 90, output
    assert "halay: 2 ranks on 2 hosts" in output


def test_training_follows_the_nodes_that_are_offered_and_outlives_one(kill_second_node):
    """It comes last, since the node stays lost."""
    offered = {lab.ADDRESSES[1]: 1}

    class Discovery:
        def find_available_hosts_and_slots(self):
            return dict(offered)

    def count():
        hvd.init()

        @hvd.elastic.run
        def run(state):
            while state.sizes != [1, 2, 1]:
                size = int(hvd.allreduce(np.array(1), op=hvd.Sum, name="size"))
                if state.sizes[-1:] != [size]:
                    state.sizes.append(size)
                    state.save()
                    if hvd.rank() == 0:
                        ray_logger.log(size)
                state.commit()
            return state.sizes, socket.gethostname()

        return run(hvd.elastic.ObjectState(sizes=[]))

    def upset(size):
        offered[lab.ADDRESSES[0]] = 1
        if size == 2:
            kill_second_node()

    settings = RayExecutor.create_settings()
    settings.discovery = Discovery()
    with started(settings, min_workers=1, override_discovery=False) as executor:
        assert executor.run(count, callbacks=[upset]) == [([1, 2, 1], lab.names()[0])]
