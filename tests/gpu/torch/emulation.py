"""Lets PyTorch's build for CUDA run on the double. Importing it is enough.

Its streams, events, futures and allocator are its own. Each kernel becomes the CPU's, run on the
same memory once the stream has got there, and the double is told what that reads and writes.
"""

import ctypes
import functools
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map

ALLOCATIONS, HOST_WAITS, NCCL_KERNELS, RUNNING_NCCL_KERNELS, OPENED_GPUS, HOST_COPIES = range(6)
ON_GPU = 1 << 62
WITHOUT_KERNELS = {"empty", "empty_strided", "resize_", "set_", "record_stream", "is_set_to"}
WITHOUT_KERNELS |= {"_local_scalar_dense", "is_pinned", "_pin_memory", "_efficientzerotensor"}

double = ctypes.CDLL("libcuda.so.1")
double.double_count.restype = ctypes.c_uint64


def count(which):
    return double.double_count(ctypes.c_size_t(which))


def hold_nccl(is_held):
    double.double_hold_nccl(ctypes.c_bool(is_held))


def await_nccl():
    double.double_await_nccl()


def _is_on_gpu(value):
    return isinstance(value, torch.Tensor) and value.is_cuda


def _on_host(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not _is_on_gpu(value):
        return value
    if value.numel() == 0:
        return torch.empty(value.shape, dtype=value.dtype)
    own = value.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        own.data_ptr() & ~ON_GPU, torch.device("cpu"), own.nbytes()
    )
    alias = torch.empty(0, dtype=value.dtype)
    return alias.set_(storage, value.storage_offset(), value.shape, value.stride())


def _launch(device, uses):
    words = []
    for tensor, writes in uses:
        if tensor.numel():
            last = sum(
                (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=False)
            )
            words += [tensor.data_ptr(), (last + 1) * tensor.element_size(), writes]
    with torch.cuda.device(device):
        # As a launch does, this opens the GPU for a thread that has chosen none.
        stream = torch.cuda.current_stream()
        ctypes.CDLL("libcudart.so.13").cudaSetDevice(stream.device_index)
        table = (ctypes.c_uint64 * len(words))(*words)
        double.double_kernel(
            ctypes.c_size_t(stream.cuda_stream), table, ctypes.c_size_t(len(words) // 3)
        )


def _kernel(op, *args, **kwargs):
    schema = op._schema.arguments
    given = [
        *zip(schema, args, strict=False),
        *((a, kwargs[a.name]) for a in schema if a.name in kwargs),
    ]
    uses = [
        (tensor, bool(argument.alias_info and argument.alias_info.is_write))
        for argument, value in given
        for tensor in filter(_is_on_gpu, tree_leaves(value))
    ]
    device = uses[0][0].device if uses else kwargs["device"]
    _launch(device, uses)
    originals = {}

    def to_host(value):
        alias = _on_host(value)
        originals[id(alias)] = alias, value
        return alias

    def to_gpu(value):
        if not isinstance(value, torch.Tensor):
            return value
        _, tensor = originals.get(id(value), (None, None))
        if tensor is None:
            tensor = torch.empty_like(value, device=device)
        elif tensor.shape == value.shape:
            return tensor
        _launch(device, [(tensor.resize_(value.shape), True)])
        _on_host(tensor).copy_(value)
        return tensor

    return tree_map(to_gpu, op(*tree_map(to_host, args), **tree_map(to_host, kwargs)))


def _copy(target, source, non_blocking=False):
    if not (target.is_cuda and source.is_cuda) and not non_blocking:
        torch.cuda.current_stream((target if target.is_cuda else source).device).synchronize()
    return _kernel(torch.ops.aten.copy_.default, target, source)


_library = torch.library.Library("aten", "IMPL")
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    for _name in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
        _space, _, _rest = _name.partition("::")
        _base, _, _overload = _rest.partition(".")
        if _space == "aten" and _base not in WITHOUT_KERNELS:
            _op = getattr(getattr(torch.ops.aten, _base), _overload or "default")
            if not _op.is_view:
                _library.impl(_op, functools.partial(_kernel, _op), "CUDA")
    _library.impl("copy_", _copy, "CUDA")
