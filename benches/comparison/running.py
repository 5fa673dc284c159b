"""Runs one contender once, under a time-out."""

import os
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from . import ComparisonError

# A setting left in the user's shell would change a contender without showing in the report.
SETTING_PREFIXES = (
    *("HALAY_", "HOROVOD_", "GLOO_", "MALLOC_", "FI_", "UCX_", "UCC_", "CCL_"),
    *("OMPI_", "PRTE_", "PMIX_", "MPIR_", "MPICH_", "HYDRA_", "I_MPI_"),
)
GRACE_S = 5


@dataclass(frozen=True)
class Contender:
    """One program in one configuration."""

    name: str
    command: Sequence[str]
    settings: Mapping[str, str] = field(default_factory=dict)

    def with_settings(self, **settings: str) -> "Contender":
        return replace(self, settings={**self.settings, **settings})

    def shell_line(self) -> str:
        """What to type to run it by hand."""
        assignments = [f"{name}={value}" for name, value in self.settings.items()]
        return shlex.join([*assignments, *self.command])


def run(contender: Contender, timeout_s: float) -> str:
    """Returns the contender's standard output. Raises unless it succeeds in time."""
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith(SETTING_PREFIXES)
    }
    # Files, unlike pipes, cannot keep us waiting for a rank that outlives its launcher.
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        try:
            process = subprocess.Popen(
                contender.command,
                env={**inherited, **contender.settings},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                process_group=0,
            )
        except OSError as error:
            raise ComparisonError(f"cannot start: {error}") from error
        try:
            status = process.wait(timeout_s)
            failure = f"exit status {status}" if status else None
        except subprocess.TimeoutExpired:
            failure = f"still running after {timeout_s:g} s"
        finally:
            _stop(process)
        output.seek(0)
        errors.seek(0)
        if failure:
            raise ComparisonError(f"{failure}\n{output.read()[-2000:]}{errors.read()[-4000:]}")
        return output.read()


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Asks first: only the launcher knows the ranks that it put in groups of their own."""
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(GRACE_S)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def exit_on_signals() -> None:
    """Lets `finally` blocks stop the programs and take down the lab."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
