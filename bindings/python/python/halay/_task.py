"""What `halay.run` starts: `python -m halay._task MARK [FILE]`."""

from __future__ import annotations

import base64
import contextlib
import os
import secrets
import sys
from pathlib import Path

import cloudpickle

from halay import _basics
from halay._objects import broadcast_object

# A line of this many bytes in base64 is written to a pipe whole, whatever else writes there.
PIECE_BYTES = 2880


def main(mark: str, path: str | None = None) -> None:
    if path is None:
        # Only rank 0 has stdin. The function starts a world of its own afterwards.
        _basics.init()
        task = broadcast_object(sys.stdin.buffer.read() if _basics.rank() == 0 else b"")
        _basics.shutdown()
    else:
        task = Path(path).read_bytes()
    folders, call = cloudpickle.loads(task)
    sys.path += [folder for folder in folders if folder not in sys.path]
    function, args, kwargs = cloudpickle.loads(call)
    try:
        result = function(*args, **kwargs)
    except Exception as error:
        with contextlib.suppress(Exception):
            report(mark, "error", error)
        raise
    report(mark, "value", result)


def report(mark: str, kind: str, outcome: object) -> None:
    """Stdout is the one way back to the launcher that needs no network of its own."""
    data = cloudpickle.dumps(outcome)
    place = os.environ.get("HALAY_RANK") or os.environ["HALAY_WORKER"]
    is_ranked_anew = "HALAY_RANK" not in os.environ and _basics.is_initialized()
    heading = f"{mark} {_basics.rank() if is_ranked_anew else place} {secrets.randbits(32)} {kind} "
    sys.stdout.flush()
    for start in [*range(0, len(data), PIECE_BYTES), len(data)]:
        os.write(1, heading.encode() + base64.b64encode(data[start : start + PIECE_BYTES]) + b"\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
