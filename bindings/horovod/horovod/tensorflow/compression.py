"""How tensors travel."""

from halay._compression import Compressor, NoneCompressor
from halay.tensorflow._tensors import Compression, FP16Compressor

__all__ = ["Compression", "Compressor", "FP16Compressor", "NoneCompressor"]
