"""Batch normalisation over the batches of all ranks."""

from halay.torch import SyncBatchNorm

__all__ = ["SyncBatchNorm"]
