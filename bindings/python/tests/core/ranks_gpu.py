"""CUDA tensors, on two ranks. The driver and NCCL are the doubles of tests/gpu/double."""

import ctypes
from ctypes import POINTER, byref, c_int, c_int64, c_size_t, c_uint8, c_uint16, c_uint64, c_void_p

import numpy as np
import pytest

from halay._process_sets import channel_of

driver = ctypes.CDLL("libcuda.so.1")
new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


def cuda(function, *arguments):
    assert getattr(driver, function)(*arguments) == 0, function


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_uint64),
        ("device_type", c_int),
        ("device_id", c_int),
        ("ndim", c_int),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", c_void_p),
        ("byte_offset", c_uint64),
    )


class Gpu:
    """All work goes on one stream, so the double catches a collective that ignores it."""

    def __init__(self, number):
        self.number, self.stream, self.kept = number, c_void_p(), []
        context = c_void_p()
        cuda("cuInit", 0)
        cuda("cuDevicePrimaryCtxRetain", byref(context), number)
        cuda("cuCtxSetCurrent", context)
        cuda("cuStreamCreate", byref(self.stream), 1)

    def upload(self, values):
        """Returns a capsule, and the address in it."""
        array, address = np.float32(values), c_uint64()
        size = c_size_t(array.nbytes)
        cuda("cuMemAlloc_v2", byref(address), size)
        cuda("cuMemcpyHtoDAsync_v2", address, c_void_p(array.ctypes.data), size, self.stream)
        shape = (c_int64 * array.ndim)(*array.shape)
        tensor = DLTensor(address.value, 2, self.number, array.ndim, 2, 32, 1, shape)
        self.kept += [array, tensor]
        return new_capsule(ctypes.addressof(tensor), b"dltensor", None), address.value

    def download(self, address, shape):
        array = np.empty(shape, np.float32)
        size = c_size_t(array.nbytes)
        cuda(
            "cuMemcpyDtoHAsync_v2",
            c_void_p(array.ctypes.data),
            c_uint64(address),
            size,
            self.stream,
        )
        cuda("cuStreamSynchronize", self.stream)
        return array.tolist()

    def read(self, handle):
        (output,) = handle.wait()
        interface = output.__cuda_array_interface__
        assert interface["typestr"] == "<f4" and not hasattr(output, "__array_interface__")
        return self.download(interface["data"][0], interface["shape"])


def test_every_collective_follows_the_callers_stream(hvd):
    rank, group = hvd.rank(), channel_of(hvd.global_process_set).group
    gpu = Gpu(rank)
    stream = gpu.stream.value
    rows = [[rank, 1], [2, 3]]

    (tensor, address), (output, output_address) = gpu.upload(rows), gpu.upload(rows)
    group.allreduce("into", [tensor], [output], hvd.Sum, stream=stream).wait()
    assert gpu.download(output_address, (2, 2)) == [[1, 2], [4, 6]]
    assert gpu.read(group.allgather("gather", [tensor], stream)) == [[0, 1], [2, 3], [1, 1], [2, 3]]
    assert (
        gpu.read(group.reduce_scatter("share", [tensor], hvd.Sum, stream=stream))
        == [[[1, 2]], [[4, 6]]][rank]
    )
    assert (
        gpu.read(group.alltoall("deal", tensor, None, stream))
        == [[[0, 1], [1, 1]], [[2, 3], [2, 3]]][rank]
    )
    group.allreduce("in place", [tensor], None, hvd.Average, stream=stream).wait()
    assert gpu.download(address, (2, 2)) == [[0.5, 1], [2, 3]]

    tensor, address = gpu.upload(rows)
    group.broadcast("copy", tensor, 1, stream).wait()
    assert gpu.download(address, (2, 2)) == [[1, 1], [2, 3]]
    with pytest.raises(ValueError, match="different devices"):
        group.allreduce("mixed", [tensor, np.zeros(2)], None, hvd.Sum)
