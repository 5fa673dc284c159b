"""A standalone Spark cluster of two hosts, each with two cores and two GPUs in name."""

import contextlib
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import horovod.spark
import lab
import programs
import pyspark
import pytest

from halay import HalayError
from halay.spark import run

SPARK_CLASS = Path(pyspark.__file__).parent / "bin/spark-class"
MASTER = f"spark://{lab.ADDRESSES[0]}:7077"
# The JVMs live for seconds, so compiling well would not pay.
JAVA = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:-UsePerfData"


@pytest.fixture(scope="module", autouse=True)
def context(directory):
    gpus = directory / "gpus.json"
    name = {"componentName": "spark.worker", "resourceName": "gpu"}
    gpus.write_text(json.dumps([{"id": name, "addresses": ["4", "5"]}]))
    worker_options = f"-Dspark.worker.resource.gpu.amount=2 -Dspark.worker.resourcesFile={gpus}"
    with contextlib.ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("JAVA_TOOL_OPTIONS", f"{JAVA} -Djava.io.tmpdir={directory}")
        patch.setenv("SPARK_HOME", str(SPARK_CLASS.parents[1]))
        patch.setenv("PYSPARK_PYTHON", sys.executable)
        patch.setenv("SPARK_LOCAL_IP", lab.ADDRESSES[0])
        master = [SPARK_CLASS, "org.apache.spark.deploy.master.Master", "-h", lab.ADDRESSES[0]]
        stack.enter_context(lab.daemon(0, master, directory))
        for host, address in enumerate(lab.ADDRESSES):
            worker = [SPARK_CLASS, "org.apache.spark.deploy.worker.Worker", "-h", address]
            worker += ["-c", 2, "-m", "1g", "-d", directory / f"spark{host}", MASTER]
            variables = {"SPARK_LOCAL_IP": address, "SPARK_WORKER_OPTS": worker_options}
            stack.enter_context(lab.daemon(host, worker, directory, **variables))
        lab.wait_until(lambda: lab.is_listening(lab.ADDRESSES[0], 7077))
        settings = {
            "spark.ui.enabled": "false",
            "spark.executor.resource.gpu.amount": "2",
            "spark.task.resource.gpu.amount": "1",
        }
        conf = pyspark.SparkConf().setAll(settings.items())
        context = stack.enter_context(pyspark.SparkContext(MASTER, "tests", conf=conf))
        yield context


def test_ranks_get_their_places_and_a_secret_that_no_log_has(directory):
    def look(suffix, *, name):
        variables = os.environ["CUDA_VISIBLE_DEVICES"], os.environ[name] + suffix
        return programs.place(), programs.place(), *variables, programs.secret()

    assert horovod.spark.run is run
    results = run(look, ["!"], {"name": "NUMBER"}, num_proc=4, env={"NUMBER": 7})
    places, again, gpus, numbers, secrets = zip(*results)
    assert places == again == ((0, 0, 0, 10), (1, 1, 0, 10), (2, 0, 1, 10), (3, 1, 1, 10))
    assert [sorted(each.split(",")) for each in gpus] == [["4", "5"]] * 4
    assert set(numbers) == {"7!"} and len(set(secrets)) == 1
    lab.assert_no_file_has(secrets[0], directory)


def test_a_model_trains_as_under_halay_run(weights):
    results = run(programs.train, num_proc=2)
    assert [result["weights"] for result in results] == [weights] * 2
    assert sorted(result["host"] for result in results) == lab.names()


@pytest.mark.parametrize(
    ("how", "says"),
    [
        ("raise", r"raised an exception:\nTraceback.*in fail.*KeyError: 'no such shard'$"),
        ("kill", "was killed by signal 9"),
    ],
)
def test_a_failure_names_its_rank_and_leaves_no_process(how, says, tmp_path):
    with pytest.raises(HalayError, match=rf"(?s)^rank 1 \(.+?\) {says}") as caught:
        run(programs.fail, [how, tmp_path], {"children": True}, num_proc=3)
    assert caught.value.rank == 1
    pids = [path.name for path in tmp_path.iterdir()]
    assert len(pids) == 6
    lab.wait_until(lambda: all(map(lab.has_ended, pids)))
    lab.wait_until(lambda: not lab.processes("cmdline", "halay._spark_rank"))


def test_a_job_waits_for_busy_slots_only_until_its_timeout(context, tmp_path):
    with ThreadPoolExecutor() as threads:
        other = threads.submit(run, programs.hang, [tmp_path], num_proc=1)
        try:
            lab.wait_until(lambda: any(tmp_path.iterdir()))
            with pytest.raises(HalayError, match="other jobs left Spark no 4 free slots"):
                run(programs.place, num_proc=4, start_timeout=0.5)
        finally:
            context.cancelAllJobs()
        with pytest.raises(HalayError, match=r"Spark ended the job.*cancel"):
            other.result()
    lab.wait_until(lambda: not lab.processes("cmdline", "halay._spark_rank"))


def test_what_cannot_run_is_refused():
    with pytest.raises(HalayError, match="4 slots for 5 ranks"):
        run(programs.place, num_proc=5, start_timeout=0.2)
    with pytest.raises(HalayError, match=r"rank 0 .* status 127.*/no/python"):
        run(programs.place, num_proc=1, executable="/no/python")
    with pytest.raises(ValueError, match="num_proc is 0"):
        run(programs.place, num_proc=0)
    with pytest.raises(ValueError, match="give the function itself"):
        run(None)
