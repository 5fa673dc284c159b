"""Collectives on anything that can be pickled."""

from __future__ import annotations

from typing import Any, TypeVar

import cloudpickle
import numpy as np

from halay._process_sets import Channel, ProcessSet, channel_of, global_process_set
from halay.exceptions import _refusal

T = TypeVar("T")

# The first byte that a rank sends. One that cannot pickle says so, since the rest are waiting.
PICKLED, REFUSED = b"\0", b"\1"


def broadcast_object(
    obj: T,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> T:
    """Returns the `obj` of `root_rank`, sent by cloudpickle. The other ranks may pass anything.

    Unpickling can run code, so any rank of a job can run code on the others. Only ranks that have
    proved the job's secret can send objects, and they are encrypted between hosts.
    """
    channel = channel_of(process_set)
    with channel.call("broadcast_object.length", name) as call:
        root = channel.root(root_rank)
        is_root = channel.group.rank == root
        packet = _pack(obj if is_root else None)
        length = np.array([len(packet)])
        handle = channel.group.broadcast(call, length, root)
    handle.wait()
    data = np.frombuffer(packet, np.uint8) if is_root else np.empty(length[0], np.uint8)
    with channel.call("broadcast_object", name) as call:
        handle = channel.group.broadcast(call, data, root)
    handle.wait()
    if is_root and packet.startswith(PICKLED):
        return obj
    received: T = _unpack(data.data, root_rank)
    return received


def allgather_object(
    obj: T, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[T]:
    """Returns a list of every member's `obj`, in rank order, sent as by `broadcast_object`."""
    return gather_objects(obj, channel_of(process_set), name)


def gather_objects(obj: T, channel: Channel, name: str | None) -> list[T]:
    packet = np.frombuffer(_pack(obj), np.uint8)
    with channel.call("allgather_object", name) as call:
        handle = channel.group.allgather(call, [packet])
    (output,) = handle.wait()
    packets = np.split(np.asarray(output), np.cumsum(output.rows)[:-1])
    return [_unpack(packet.data, rank) for packet, rank in zip(packets, channel.ranks)]


def _pack(obj: object) -> bytearray:
    try:
        return bytearray().join([PICKLED, cloudpickle.dumps(obj)])
    except Exception as error:
        return bytearray(REFUSED + f"{type(error).__name__}: {error}".encode(errors="replace"))


def _unpack(packet: memoryview, rank: int) -> Any:
    if packet[:1] == REFUSED:
        raise _refusal(f"rank {rank} cannot pickle its object: {bytes(packet[1:]).decode()}")
    return cloudpickle.loads(packet[1:])
