"""How rank 0 of a collective group gives the others its addresses and the secret."""

from __future__ import annotations

import threading
from typing import Any

import ray

from halay.exceptions import HalayError

_POLL_SECONDS = 0.05


class _Ticket:
    def __init__(self, text: str) -> None:
        self._text = text

    def read(self) -> str:
        return self._text


class TicketExchange:
    """Rank 0's ticket lies in a named actor, which Ray ends with rank 0, so none is ever stale."""

    def __init__(self, group_name: str) -> None:
        self._name = f"halay-ticket-{group_name}"
        self._actor: Any = None
        self._closed = threading.Event()

    def share(self, ticket: str | None) -> str:
        if ticket is not None:
            options = {"name": self._name, "num_cpus": 0, "scheduling_strategy": "DEFAULT"}
            self._actor = ray.remote(_Ticket).options(**options).remote(ticket)
            return ticket
        while not self._closed.wait(_POLL_SECONDS):
            try:
                return str(ray.get(ray.get_actor(self._name).read.remote()))
            except (ValueError, ray.exceptions.RayActorError):
                continue
        raise HalayError("rank 0 has not called init_collective_group")

    def close(self) -> None:
        self._closed.set()
        if self._actor is not None:
            ray.kill(self._actor)
