"""Scripts that were written for torchrun, under `halay run`."""

from pathlib import Path

import pytest

import jobs

pytest.importorskip("accelerate")
pytest.importorskip("lightning")
SCRIPT = Path(__file__).parent / "torchrun_script.py"


@pytest.mark.parametrize(("library", "backend"), [("accelerate", "gloo"), ("lightning", "halay")])
def test_a_library_forms_one_job(library, backend):
    lines = jobs.launch(2, SCRIPT, library).stdout.splitlines()
    said = sorted(line for line in lines if f"{library}: " in line)
    assert said == [f"[{rank}] {library}: 3 over {backend}" for rank in range(2)]


def test_none_runs_alone_in_an_elastic_job():
    libraries = ["plain", "accelerate", "lightning"]
    job = jobs.launch(1, SCRIPT, *libraries, flags=["--min-np", "1", "--max-np", "1"])
    assert job.stdout.count("this job is elastic") == len(libraries), job.stdout + job.stderr
