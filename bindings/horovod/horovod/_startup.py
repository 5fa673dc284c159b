"""What happens when the package is imported."""

import importlib.metadata
import os
import warnings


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
