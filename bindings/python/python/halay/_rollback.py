"""Undoing a `sync` that a lost rank has cut short, whatever class the state is of."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import cloudpickle


class Rollback:
    """Holds on to the attributes of a state and its handlers, and so to their saved copies.

    A `sync` of Halay's never writes into a saved copy, and at most puts a new one in its place. A
    program's own may do anything, so `with_check` takes a digest of what such an object holds.
    """

    def __init__(self, holders: Sequence[Any], with_check: bool) -> None:
        self._attributes = [(holder, dict(vars(holder))) for holder in holders]
        own = [each for each in holders if not type(each).sync.__module__.startswith("halay.")]
        self._checked = own if with_check else []
        self._digest = _digest(self._checked)
        self.is_at_risk = False
        """Whether another commit may have begun to replace this one."""

    def put_back(self) -> None:
        for holder, attributes in self._attributes:
            vars(holder).clear()
            vars(holder).update(attributes)

    def is_intact(self) -> bool:
        """After `put_back` and the state's `restore`, whether all is as it was."""
        if not self.is_at_risk:
            return True
        return self._digest is not None and self._digest == _digest(self._checked)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def persistent_id(self, value: Any) -> Any:
        # The pickle of a PyTorch tensor holds its address.
        return value.detach().cpu().numpy() if hasattr(type(value), "untyped_storage") else None


def _digest(holders: Sequence[Any]) -> bytes | None:
    hasher = hashlib.blake2b()
    try:
        for holder in holders:
            values = {name: v for name, v in vars(holder).items() if name != "_reset_callbacks"}
            _Pickler(SimpleNamespace(write=hasher.update)).dump(values)
    except Exception:
        return None
    return hasher.digest()
