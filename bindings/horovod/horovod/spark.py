"""`halay.spark`, under Horovod's name. It has no estimators."""

from halay.spark import run

__all__ = ["run"]
