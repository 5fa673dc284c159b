"""Starting jobs from a test. `halay` and `mpirun` come from PATH."""

import os
import subprocess
import sys
import textwrap

LAUNCHERS = {
    "halay": ["halay", "run", "-np"],
    "mpirun": [
        "mpirun.openmpi",
        "--allow-run-as-root",
        "--oversubscribe",
        "--bind-to",
        "none",
        "-np",
    ],
}


def command(ranks, *arguments, launcher="halay", flags=()):
    """Runs this Python with `arguments`."""
    return [*LAUNCHERS[launcher], str(ranks), *flags, sys.executable, *map(str, arguments)]


def launch(ranks, *arguments, status=0, timeout=300, env=None, cwd=None, **how):
    """Returns the finished job, with its output as text. A `status` of None accepts any."""
    job = subprocess.run(
        command(ranks, *arguments, **how),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout,
        env={**os.environ, **(env or {})},
        cwd=cwd,
    )
    assert status in (None, job.returncode), f"status {job.returncode}\n{job.stdout}{job.stderr}"
    return job


def launch_code(ranks, code, *arguments, **how):
    return launch(ranks, "-c", textwrap.dedent(code), *arguments, **how)
