"""The store of a job that a launcher has started. It opens a port only for another back end."""

from __future__ import annotations

import contextlib
import pickle
import threading
import time
from datetime import timedelta
from typing import Any, Callable

import numpy as np
import torch.distributed as dist

from halay._native import Handle, OrderedGroup
from halay.exceptions import HalayError
from halay.torch.distributed._polling import poll
from halay.torch.distributed._world import OwnedWorld

_REQUEST, _ANSWER = 0, 1
_LONGEST_PAUSE_S = 0.05


def _forwarded(name: str) -> Any:
    return lambda self, *arguments: self._call(name, *arguments)


class LazyStore(dist.Store):
    """It is PyTorch's own, made on first use, unless it has been put on Halay's links."""

    def __init__(self, create: Callable[[], Any]) -> None:
        super().__init__()
        self._create, self._store = create, None
        self._remote: _RemoteStore | None = None

    def open(self) -> Any:
        """PyTorch's own."""
        if self._store is None:
            self._store = self._create()
        return self._store

    def put_on(self, owner: OwnedWorld) -> None:
        """All ranks call this."""
        if self._store is None:
            self._remote = _RemoteStore(owner)

    @staticmethod
    def under(store: Any) -> LazyStore | None:
        """The lazy store that `store` is, behind any prefixes."""
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        return store if isinstance(store, LazyStore) else None

    def clone(self) -> LazyStore:
        return self

    def get(self, key: str) -> Any:
        self.wait([key])
        return self._call("get", key)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        timeout = timeout or self.timeout
        if self._remote is None:
            self.open().wait(keys, timeout)
            return
        deadline = time.monotonic() + timeout.total_seconds()
        if not poll(lambda: self._call("check", keys), deadline, _LONGEST_PAUSE_S):
            error = getattr(dist, "DistStoreError", RuntimeError)
            raise error(f"wait timeout after {timeout}: no rank has set all the keys {keys}")

    def _call(self, name: str, *arguments: Any) -> Any:
        if self._remote is None:
            return getattr(self.open(), name)(*arguments)
        return self._remote.call(name, arguments)

    set = _forwarded("set")
    add = _forwarded("add")
    check = _forwarded("check")
    compare_set = _forwarded("compare_set")
    delete_key = _forwarded("delete_key")
    num_keys = _forwarded("num_keys")


def _has(store: Any, keys: list[str]) -> bool:
    if hasattr(store, "check"):
        return bool(store.check(keys))
    # PyTorch 2.1 can only wait, and takes 0 for no limit.
    with contextlib.suppress(RuntimeError):
        store.wait(keys, timedelta(milliseconds=1))
        return True
    return False


class _RemoteStore:
    """A thread of rank 0 keeps it, and answers the others' messages. No request waits."""

    def __init__(self, owner: OwnedWorld) -> None:
        group = owner.world.process_set(owner.world.everyone().ranks)
        assert group is not None
        self._group, self._turn = OrderedGroup(group, "the store"), threading.Lock()
        self._keys = dist.HashStore() if group.rank == 0 else None
        if group.rank == 0 and group.size > 1:
            self._group.set_timeout(None)
            owner.worker("halay-store").run(self._serve)

    def call(self, name: str, arguments: tuple[Any, ...]) -> Any:
        if self._keys is not None:
            return self._apply(name, arguments)
        with self._turn:
            self._send((name, arguments), 0, _REQUEST)
            answer = pickle.loads(np.asarray(self._receive(0, _ANSWER).wait()[0]).tobytes())
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _apply(self, name: str, arguments: tuple[Any, ...]) -> Any:
        assert self._keys is not None
        if name == "check":
            return _has(self._keys, *arguments)
        if name == "get" and not _has(self._keys, list(arguments)):
            raise RuntimeError(f"the key {arguments[0]!r} was deleted from the store meanwhile")
        return getattr(self._keys, name)(*arguments)

    def _serve(self) -> None:
        # It ends with the world, or with the last other rank.
        with contextlib.suppress(HalayError):
            while True:
                request = self._receive(None, _REQUEST)
                request.sleep()
                (message,) = request.wait()
                try:
                    answer = self._apply(*pickle.loads(np.asarray(message).tobytes()))
                except Exception as error:
                    answer = RuntimeError(str(error))
                self._send(answer, message.rows[0], _ANSWER)

    def _send(self, value: object, rank: int, tag: int) -> None:
        self._group.send(np.frombuffer(pickle.dumps(value), np.uint8), rank, tag)

    def _receive(self, rank: int | None, tag: int) -> Handle:
        return self._group.receive(np.empty(0, np.uint8), rank, tag, allocates=True)
