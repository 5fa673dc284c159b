"""The `horovodrun` command, which is `halay run`."""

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
