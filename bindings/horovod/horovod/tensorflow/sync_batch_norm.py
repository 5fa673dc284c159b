"""Batch normalization over the batches of all ranks."""

from halay.keras import SyncBatchNormalization

__all__ = ["SyncBatchNormalization"]
