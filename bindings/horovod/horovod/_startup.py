"""What happens when the package is imported."""

import importlib.metadata
import os
import socket
import warnings

from halay import _job
from halay._process_sets import channel_of, global_process_set


def warn_of_horovod() -> None:
    try:
        version = importlib.metadata.version("horovod")
    except importlib.metadata.PackageNotFoundError:
        return
    warnings.warn(
        f"both Horovod {version} and halay-horovod are installed, and they have files of the same "
        "names; this is halay-horovod, which is not the Horovod project. Run `pip uninstall "
        "horovod halay-horovod`, and then install the one that you want",
        stacklevel=3,
    )


def export_place() -> None:
    """Scripts read these variables, which Horovod's launcher sets."""
    for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"):
        if value := os.environ.get(f"HALAY_{name}"):
            os.environ[f"HOROVOD_{name}"] = value
    if "HALAY_LOCAL_RANK" in os.environ:
        os.environ["HOROVOD_HOSTNAME"] = socket.gethostname()
        _job.after_entering.append(_export_place_in)
        if _job.running is not None:
            _export_place_in(_job.running)


def _export_place_in(job: _job.Job) -> None:
    """What is known only after `init`. In an elastic job, it changes with the ranks."""
    place = {"CROSS_RANK": job.cross_rank, "CROSS_SIZE": job.cross_size}
    if job.is_elastic:
        group = channel_of(global_process_set).group
        place.update(RANK=group.rank, SIZE=group.size, LOCAL_SIZE=job.local_size)
    os.environ.update({f"HOROVOD_{name}": str(value) for name, value in place.items()})
