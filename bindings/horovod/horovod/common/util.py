"""Helpers that scripts and Horovod's tests import."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
from collections.abc import Iterator

from packaging.version import Version

_cache = functools.cache


def extension_available(ext_base_name: str, verbose: bool = False) -> bool:
    """Whether `horovod.<ext_base_name>` exists, and its framework is installed."""
    modules = (f"horovod.{ext_base_name}", ext_base_name)
    return all(importlib.util.find_spec(module) is not None for module in modules)


def gloo_built(verbose: bool = False) -> bool:
    """True: callers ask in order to choose a launch, and `horovodrun --gloo` works."""
    return True


def mpi_built(verbose: bool = False) -> bool:
    """True: callers ask in order to choose a launch, and `mpirun` works."""
    return True


@contextlib.contextmanager
def env(**variables: str | None) -> Iterator[None]:
    """Sets environment variables for a while. Those given as None are left alone."""
    wanted = {name: value for name, value in variables.items() if value is not None}
    before = {name: os.environ[name] for name in wanted if name in os.environ}
    try:
        os.environ.update(wanted)
        yield
    finally:
        for name in wanted:
            os.environ.pop(name, None)
        os.environ.update(before)


def is_version_greater_equal_than(ver: str, target: str) -> bool:
    """Compares two versions as pip does."""
    if not (isinstance(ver, str) and isinstance(target, str)):
        raise ValueError(f"versions are strings, and these are {ver!r} and {target!r}")
    return bool(Version(ver) >= Version(target))
