"""Tagged messages between two ranks, which do not block their caller."""

from __future__ import annotations

from collections import defaultdict, deque
from concurrent.futures import Future
from typing import Any, Callable

import numpy as np
import torch
from torch import Tensor

from halay._native import Group
from halay.torch._storage import Hold
from halay.torch._tensors import TENSORS
from halay.torch.distributed._work import Lane


class Messages:
    """Each direction to each peer has a thread. A message goes through host memory."""

    def __init__(self, group: Group, lane_named: Callable[[str], Lane]) -> None:
        self._group, self._lane_named = group, lane_named
        # By sender and tag, those that came ahead of the one that was asked for.
        self._early: defaultdict[tuple[int, int], deque[Tensor]] = defaultdict(deque)

    def send(self, tensor: Tensor, peer: int, tag: int) -> Future[Any]:
        data = _bytes_of(TENSORS.dense(tensor).detach().cpu())

        def send() -> None:
            self._group.send(np.array([tag, len(data)], np.int64), peer)
            self._group.send(TENSORS.lend(data), peer)

        return self._start(f"halay-to-{peer}", send, data)

    def receive(self, tensor: Tensor, peer: int, tag: int) -> Future[Any]:
        """Its result is a tensor in host memory, which is `tensor` itself where that can be."""
        is_direct = not tensor.is_cuda and tensor.is_contiguous()
        target = (
            tensor if is_direct else torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        )

        def receive() -> Tensor:
            self._receive(_bytes_of(target.detach()), peer, tag)
            return target

        return self._start(f"halay-from-{peer}", receive, target)

    def _receive(self, data: Tensor, peer: int, tag: int) -> None:
        header = np.empty(2, np.int64)
        while not self._early.get((peer, tag)):
            self._group.receive(header, peer)
            found, length = header.tolist()
            if (found, length) == (tag, len(data)):
                self._group.receive(TENSORS.lend(data), peer)
                return
            other = data.new_empty(length)
            self._group.receive(TENSORS.lend(other), peer)
            self._early[peer, found].append(other)
        message = self._early[peer, tag].popleft()
        if len(message) != len(data):
            raise RuntimeError(
                f"rank {peer} of the group sent {len(message)} bytes with tag {tag}, and the "
                f"tensor given to recv has {len(data)}"
            )
        data.copy_(message)

    def _start(self, lane: str, task: Callable[[], object], tensor: Tensor) -> Future[Any]:
        transfer: Future[Any] = Future()
        holds = [Hold(tensor)]

        def run() -> None:
            try:
                result = task()
                holds.clear()
                transfer.set_result(result)
            except Exception as error:
                transfer.set_exception(error)

        self._lane_named(lane).run(run)
        return transfer


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)
