"""A store that opens no port until something uses it."""

from __future__ import annotations

from typing import Any, Callable

import torch.distributed as dist


def _forwarded(name: str) -> Any:
    return lambda self, *args: getattr(self.open(), name)(*args)


class LazyStore(dist.Store):
    """PyTorch wants a store for every group, and Halay's need none under a launcher."""

    def __init__(self, create: Callable[[], Any]) -> None:
        super().__init__()
        self._create, self._store = create, None

    def open(self) -> Any:
        """The real store."""
        if self._store is None:
            self._store = self._create()
        return self._store

    @staticmethod
    def under(store: Any) -> LazyStore | None:
        """The lazy store that `store` is, behind any prefixes."""
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        return store if isinstance(store, LazyStore) else None

    set = _forwarded("set")
    get = _forwarded("get")
    add = _forwarded("add")
    wait = _forwarded("wait")
    check = _forwarded("check")
    compare_set = _forwarded("compare_set")
    delete_key = _forwarded("delete_key")
    num_keys = _forwarded("num_keys")
