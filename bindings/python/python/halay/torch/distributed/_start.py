"""From `init_process_group` and `new_group` to Halay's worlds and process sets."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any, NoReturn

import torch.distributed as dist
from torch.distributed.rendezvous import _rendezvous_handlers

from halay._native import Member
from halay.torch.distributed._group import NAME, HalayGroup, OwnedWorld

# Where one of these is set, Halay can tell the ranks of a launcher that PyTorch does not know.
_LAUNCHERS = ("HALAY_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_STEP_NUM_TASKS")

_is_registered = False
# The world that the rendezvous formed, on its way to the default group.
_launched: OwnedWorld | None = None


def register() -> None:
    """Makes the name known to PyTorch. Importing `halay.torch` calls this."""
    global _is_registered
    if _is_registered:
        return
    _is_registered = True
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
    from_environment = _rendezvous_handlers["env"]

    def meet(url: str, **kwargs: Any) -> Any:
        # With no MASTER_ADDR, PyTorch's own way would only raise an error.
        if os.environ.get("MASTER_ADDR") or not any(name in os.environ for name in _LAUNCHERS):
            return from_environment(url, **kwargs)
        return _meet_through_launcher()

    _rendezvous_handlers["env"] = meet


class _NoStore(dist.Store):
    """PyTorch wants a store, where Halay needs none and so opens no port."""

    def _refuse(self, *args: Any) -> NoReturn:
        raise RuntimeError(
            'without MASTER_ADDR, only the back end "halay" can start; for another, use torchrun, '
            "or set MASTER_ADDR, MASTER_PORT, RANK and WORLD_SIZE"
        )

    def set(self, *args: Any) -> NoReturn:
        self._refuse()

    def get(self, *args: Any) -> NoReturn:
        self._refuse()

    def add(self, *args: Any) -> NoReturn:
        self._refuse()

    def wait(self, *args: Any) -> NoReturn:
        self._refuse()


# PyTorch's C++ does not keep the Python half of a store alive.
_NO_STORE = _NoStore()


def _meet_through_launcher() -> Iterator[tuple[Any, int, int]]:
    global _launched
    _launched = OwnedWorld(Member())
    everyone, hosts = _launched.world.everyone(), _launched.world.hosts
    # Scripts written for torchrun pick their GPU by it.
    os.environ.setdefault("LOCAL_RANK", str(hosts[: everyone.rank].count(hosts[everyone.rank])))
    yield _NO_STORE, everyone.rank, everyone.size


def _create(options: Any, _: object) -> HalayGroup:
    global _launched
    ranks = list(options.global_ranks_in_group)
    parent = dist.group.WORLD if ranks else None
    if isinstance(parent, HalayGroup) and ranks == sorted(ranks):
        return HalayGroup(parent.owner, parent.owner.world.process_set(ranks), is_whole=False)
    owner, _launched = _launched or OwnedWorld(_meet_through_store(options)), None
    return HalayGroup(owner, owner.world.everyone(), is_whole=True)


def _meet_through_store(options: Any) -> Member:
    store, rank = options.store, options.group_rank
    # torchrun's store outlives a restart, and a group that is made again has the same prefix.
    prefix = f"halay/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    key = f"{prefix}/{store.add(f'{prefix}/rank {rank}', 1)}"

    def share(text: str | None) -> str:
        if text is not None:
            store.set(key, text)
        return str(store.get(key).decode())

    return Member((rank, options.group_size, share))
