"""The `horovodrun` command, which is `halay run`.

It differs from Horovod's in these ways:

- A line of output is `[3] text`, and not `[3]<stdout>:text`.
- The exit status is that of the first rank to fail. Horovod's, with Gloo, is 1.
- `--check-build` prints only the version. `halay info` says more.
- `--mpi` sets none of MPI's variables. For mpi4py, start the job with `mpirun`.
"""

import os
import signal
import sys

from halay._launch import find_command


def run_commandline() -> None:
    """Replaces this process with `halay run`, which takes all of horovodrun's flags."""
    # Python ignores these, and the job would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    command = find_command()
    try:
        os.execvp(command, [command, "run", *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"horovodrun: cannot start {command}: {error.strerror}; reinstall halay")


if __name__ == "__main__":
    run_commandline()
