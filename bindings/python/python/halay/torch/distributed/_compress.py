"""The library's compression for the gradients of a DDP or FSDP2 model."""

# DDP reads its hook's annotations, so they cannot be postponed.
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from halay._basics import Average
from halay._compression import Compressor, codec_of, with_feedback
from halay._native import Residual
from halay.torch.distributed._backend import GroupState
from halay.torch.distributed._calls import ALLREDUCE, NAME
from halay.torch.distributed._collectives import Collectives


def compress(model: nn.Module, compression: Compressor) -> None:
    """Compresses a DDP or FSDP2 model's gradients by `Compression.int8`, `int4`, `bf16` or `fp16`.

    Call it once, on every rank, before the first step. The model's process group must be Halay's.
    Under DDP it registers the model's one communication hook. Under FSDP2 it compresses the
    gradients' reduce-scatter, but not the weights' allgather or HSDP's allreduce.
    """
    codec = codec_of(compression)[1]
    if codec is None:
        raise ValueError(f"compression is {compression!r}; give one such as Compression.int8")
    if isinstance(model, DistributedDataParallel):
        _back_end(model.process_group, model.device)
        model.register_comm_hook((model.process_group, compression), _reduce_bucket)
        return
    sharded: list[Any] = [it for it in model.modules() if hasattr(it, "set_custom_reduce_scatter")]
    if not sharded:
        raise ValueError(
            "compress takes a DistributedDataParallel, or a model under fully_shard in PyTorch 2.9 "
            "or later; for Horovod's optimizer, give compression= to DistributedOptimizer"
        )
    for module in sharded:
        module.set_custom_reduce_scatter(_ReduceScatter(codec[0]))


def _reduce_bucket(state: Any, bucket: dist.GradBucket) -> Future[Tensor]:
    """Each parameter is a tensor of its own, so it keeps its residual when buckets are rebuilt."""
    (group, compression), buffer, parameters = state, bucket.buffer(), bucket.parameters()
    back_end, options = _back_end(group, buffer.device), _options(dist.ReduceOp.AVG, True)
    if buffer.is_sparse:
        call = back_end.allreduce([buffer], options)
    else:
        parts = buffer.split([p.numel() * (2 if p.is_complex() else 1) for p in parameters])
        codec, given = codec_of(with_feedback(compression, parameters))[1], ([buffer], [buffer])
        call = back_end.calls.collective(
            ALLREDUCE, options, parts, op=Average, given=given, codec=codec
        )
    assert call is not None
    return call.get_future().then(lambda done: done.value()[0])


class _ReduceScatter:
    """What FSDP2 calls for one module's gradients."""

    def __init__(self, name: str) -> None:
        self._codec = name, [Residual()]

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: Any,
        op: Any,
        async_op: bool = False,
    ) -> Any:
        call = Collectives.reduce_scatter_single_coalesced(
            _back_end(group, input_tensor.device),
            [output_tensor],
            [input_tensor],
            _options(op, async_op),
            self._codec,
        )
        if call is None or async_op:
            return call
        call.wait()
        return None


def _options(op: Any, is_async: bool) -> SimpleNamespace:
    return SimpleNamespace(
        reduceOp=op if hasattr(op, "op") else dist.ReduceOp(op), asyncOp=is_async
    )


def _back_end(group: Any, device: torch.device) -> GroupState:
    back_end = group._get_backend(device)
    if not isinstance(back_end, GroupState):
        raise ValueError(
            f"the model's process group is not Halay's; give init_process_group \"{NAME}\""
        )
    return back_end
