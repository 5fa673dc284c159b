"""The examples, on the Fashion-MNIST in $FASHION_MNIST. $EXAMPLES is their folder."""

import json
import os
import re
from pathlib import Path

import pytest

from jobs import launch, launch_code

EXAMPLES, DATA = Path(os.environ["EXAMPLES"]), os.environ["FASHION_MNIST"]
LEAST_ACCURACY = 75
BATCH = 500

# Importing TensorFlow takes longer than training, so one job runs several programs.
IN_TURN = """
    import json, runpy, sys
    folder, programs = sys.argv[1:]
    sys.path.insert(0, folder)
    for sys.argv in json.loads(programs):
        runpy.run_path(f"{folder}/{sys.argv[0]}", run_name="__main__")
"""


def flags(ranks):
    return ["--data", DATA, "--batch", str(BATCH // ranks)]


def run_in_turn(ranks, programs, folder, **how):
    folder.mkdir()
    return launch_code(ranks, IN_TURN, EXAMPLES, json.dumps(programs), cwd=folder, **how).stdout


def losses(output, count):
    results = re.findall(r"loss (\S+), accuracy (\S+)%", output)
    assert len(results) == count, output
    assert all(float(accuracy) >= LEAST_ACCURACY for _, accuracy in results), output
    return [float(loss) for loss, _ in results]


def keras_twice(ranks):
    return [["keras_mnist.py", *flags(ranks), "--epochs", "1"]] * 2


def test_the_tape_and_fit_match_one_process_under_both_launchers(tmp_path):
    def programs(ranks):
        return [["tensorflow_mnist.py", *flags(ranks), "--steps", "120"], *keras_twice(ranks)]

    alone = losses(run_in_turn(1, programs(1), tmp_path / "alone"), 3)
    small = ["--model", "VGG16", "--side", "32", "--batch", "2", "--steps", "1"]
    for launcher, more in (("halay", ["--fp16"]), ("mpirun", [])):
        everything = [*programs(2), ["tensorflow_synthetic.py", *small, *more, "--repeats", "1"]]
        output = run_in_turn(2, everything, tmp_path / launcher, launcher=launcher)
        assert losses(output, 3) == pytest.approx(alone, abs=2e-4)
        assert re.findall(r"step (\d+):", output) == ["120", "240"]
        assert float(re.search(r"(\S+) images/s", output)[1]) > 0


def test_fit_on_pytorch_matches_one_process(tmp_path):
    how = {"env": {"KERAS_BACKEND": "torch"}}
    alone = losses(run_in_turn(1, keras_twice(1), tmp_path / "alone", **how), 2)
    output = run_in_turn(2, keras_twice(2), tmp_path / "two", launcher="mpirun", **how)
    assert losses(output, 2) == pytest.approx(alone, abs=2e-4)
    assert re.findall(r"step (\d+):", output) == ["120", "240"]


def test_a_tf1_script_trains_and_resumes_on_one_rank_and_on_two(tmp_path):
    def train(ranks, first, last, launcher="mpirun"):
        arguments = [*flags(ranks), "--steps", last, "--checkpoints", tmp_path / str(ranks)]
        output = launch(ranks, EXAMPLES / "tensorflow1_mnist.py", *arguments, launcher=launcher)
        assert f"steps {first} to {last}:" in output.stdout
        return losses(output.stdout, 1)[0]

    alone = [train(1, 0, 120), train(1, 120, 200)]
    assert alone[1] < alone[0]
    assert [train(2, 0, 120, "halay"), train(2, 120, 200)] == pytest.approx(alone, abs=2e-4)


def test_a_tf1_rank_that_stops_early_is_named(tmp_path):
    code = """
        import os, runpy, sys
        sys.path.insert(0, os.environ["EXAMPLES"])
        sys.argv += ["--steps", ["20", "10"][int(os.environ["OMPI_COMM_WORLD_RANK"])]]
        runpy.run_module("tensorflow1_mnist", run_name="__main__")
    """
    job = launch_code(2, code, *flags(2), cwd=tmp_path, launcher="mpirun", status=1)
    assert re.search(r"UnknownError: (?s:.*)rank 1 \S+ .*shut down", job.stderr), job.stderr
