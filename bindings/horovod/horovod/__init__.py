"""Horovod's names for Halay. This is halay-horovod, and not the Horovod project."""

from horovod import _startup
from horovod.runner import run

__all__ = ["__version__", "run"]

__version__ = "0.28.1"
"""The release of Horovod whose interface this has, since scripts compare it."""

_startup.warn_of_horovod()
_startup.export_place()
