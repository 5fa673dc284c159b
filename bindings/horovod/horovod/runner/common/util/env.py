"""Reading a launcher's variables."""

import os

_PREFIXES = ("HALAY", "HOROVOD", "OMPI_COMM_WORLD", "PMI")


def get_env_rank_and_size() -> tuple[int, int]:
    """This process's rank and the number of ranks, before `init`. With no launcher, 0 and 1."""
    for prefix in _PREFIXES:
        rank, size = os.environ.get(f"{prefix}_RANK"), os.environ.get(f"{prefix}_SIZE")
        if rank and size:
            return int(rank), int(size)
        if rank or size:
            raise RuntimeError(f"only one of {prefix}_RANK and {prefix}_SIZE is set; set both")
    return 0, 1
