"""From `init_process_group` and `new_group` to Halay's worlds and process sets."""

from __future__ import annotations

import functools
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any, Callable, NoReturn
from urllib.parse import parse_qsl, urlparse

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.distributed.rendezvous import _rendezvous_handlers

from _halay_replace_gloo import IS_ASKED_FOR as REPLACES_GLOO
from halay._native import Member
from halay.torch.distributed._backend import GroupState, HalayBackend, can_subclass_backend
from halay.torch.distributed._calls import NAME
from halay.torch.distributed._process_group import HalayGroup
from halay.torch.distributed._store import LazyStore
from halay.torch.distributed._world import OwnedWorld

# Where one of these is set, Halay can tell the ranks of a launcher that PyTorch does not know.
_MPI_LAUNCHERS = ("OMPI_COMM_WORLD_RANK", "PMI_RANK")
_LAUNCHERS = (*_MPI_LAUNCHERS, "HALAY_RANK", "PMIX_RANK", "SLURM_STEP_NUM_TASKS")

# The names of the back ends that Halay answers to.
_names = {NAME}
# The world that the rendezvous formed, on its way to the default group.
_launched: OwnedWorld | None = None
# A default group keeps the Python half of its store alive, which PyTorch's C++ does not.
_stores: weakref.WeakKeyDictionary[Any, LazyStore] = weakref.WeakKeyDictionary()
# By default group, the world in which other groups are process sets.
_worlds: weakref.WeakKeyDictionary[Any, OwnedWorld] = weakref.WeakKeyDictionary()


class _NewGroup(threading.local):
    """What `_prepare_group` and `_create` tell each other, through PyTorch."""

    label = ""
    owner: OwnedWorld | None = None


_new_group = _NewGroup()


@functools.cache
def register() -> None:
    """Registers the back end "halay" with PyTorch. Importing `halay.torch` calls this."""
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
    _rendezvous_handlers["env"] = functools.partial(_rendezvous, _rendezvous_handlers["env"])
    # Only here does PyTorch show a group's back end to all ranks, members or not.
    helper = functools.partial(_prepare_group, distributed_c10d._new_process_group_helper)
    distributed_c10d._new_process_group_helper = helper
    if REPLACES_GLOO:
        _replace_gloo()


def _replace_gloo() -> None:
    if can_subclass_backend():
        create = functools.partial(_create, for_gloo=True)
        dist.Backend._plugins["GLOO"] = dist.Backend._BackendPlugin(create, True)
        # PyTorch's C++ casts a back end of Gloo's type to Gloo's class. A group keeps one back
        # end of each type, and another device's may be of the custom type.
        dist.Backend.backend_type_map["gloo"] = dist.ProcessGroup.BackendType.UNDEFINED
        _names.add("gloo")
        why = "this is made directly, or by TORCH_DISTRIBUTED_DEBUG=DETAIL; use new_group"
    else:
        why = (
            f"that needs PyTorch 2.14, and this is {torch.__version__}; ask for the back end halay"
        )

    def refuse(*arguments: object, **keywords: object) -> NoReturn:
        raise RuntimeError(
            f"HALAY_REPLACE_GLOO cannot replace this group of Gloo's: {why}, or unset the variable"
        )

    if dist.is_gloo_available():
        dist.ProcessGroupGloo.__init__ = refuse


@functools.cache
def _announce_replacement() -> None:
    if os.environ.get("HALAY_LOG", "info").strip().lower() not in ("off", "error", "warn"):
        print("halay: HALAY_REPLACE_GLOO is in force: Gloo's groups are Halay's", file=sys.stderr)


def _place(rank: str, size: str) -> tuple[str | None, str | None]:
    return os.environ.get(rank), os.environ.get(size)


def _has_variables_of_halay_run() -> bool:
    """Whether RANK, MASTER_ADDR and the rest are still as `halay run` set them."""
    return (
        "HALAY_COURIER" in os.environ
        and os.environ.get("TORCHELASTIC_RUN_ID", "").startswith("halay-run-")
        and _place("RANK", "WORLD_SIZE") == _place("HALAY_RANK", "HALAY_SIZE")
    )


def _is_job_of_halay_run(rank: object, size: object) -> bool:
    return (
        _has_variables_of_halay_run()
        and not any(name in os.environ for name in _MPI_LAUNCHERS)
        and (str(rank), str(size)) == _place("RANK", "WORLD_SIZE")
    )


def _rendezvous(
    original: Callable[..., Iterator[tuple[Any, int, int]]], url: str, **kwargs: Any
) -> Iterator[tuple[Any, int, int]]:
    """PyTorch's `env://`, which is not told the back end, and so whether a store is needed."""
    global _launched
    given = dict(parse_qsl(urlparse(url).query))
    rank = given.get("rank", os.environ.get("RANK", ""))
    size = given.get("world_size", os.environ.get("WORLD_SIZE", ""))
    has_master = os.environ.get("MASTER_ADDR") and not (
        _has_variables_of_halay_run() and any(name in os.environ for name in _MPI_LAUNCHERS)
    )
    if has_master and _is_job_of_halay_run(rank, size):
        store = LazyStore(lambda: next(original(url, **kwargs))[0])
        yield store, int(rank), int(size)
    elif has_master or not any(name in os.environ for name in _LAUNCHERS):
        yield from original(url, **kwargs)
    else:
        _launched, store = OwnedWorld(Member()), LazyStore(_lack_store)
        everyone, hosts = _launched.world.everyone(), _launched.world.hosts
        # Scripts written for torchrun pick their GPU by it.
        local_rank = str(hosts[: everyone.rank].count(hosts[everyone.rank]))
        if _has_variables_of_halay_run() or "LOCAL_RANK" not in os.environ:
            os.environ["LOCAL_RANK"] = local_rank
        yield store, everyone.rank, everyone.size


def _lack_store() -> Any:
    raise RuntimeError(
        'without MASTER_ADDR, only the back end "halay" can start; for another, use `halay run` '
        "or torchrun, or set MASTER_ADDR, MASTER_PORT, RANK and WORLD_SIZE"
    )


def _prepare_group(
    original: Callable[..., Any],
    size: int,
    rank: int | None,
    ranks: list[int],
    backend: str,
    store: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Does the part of making a group that needs ranks outside it."""
    default, name = dist.group.WORLD, kwargs.get("group_name") or args[0]
    asked = set(distributed_c10d.BackendConfig(backend).get_device_backend_map().values())
    lazy = LazyStore.under(store)
    if lazy is not None and not asked <= _names:
        # Rank 0 serves it, and other back ends use it from threads that Python does not know.
        store = dist.PrefixStore("default_pg", lazy.open())
    # A group that only its members make is named by a hash.
    is_first_for_all = asked & _names and ranks and name.isdigit() and default not in _worlds
    if is_first_for_all and _is_job_of_halay_run(default.rank(), default.size()):
        _worlds[default] = OwnedWorld(Member())
    description = kwargs.get("group_desc") if kwargs.get("group_desc") != "undefined" else None
    _new_group.label = f'group "{description or name}"' if ranks else "the default group"
    made = original(size, rank, ranks, backend, store, *args, **kwargs)
    owner, _new_group.owner = _new_group.owner, None
    if default is None and owner is not None:
        _worlds[made[0]] = owner
    if default is None and lazy is not None:
        _stores[made[0]] = lazy
        if owner is not None:
            lazy.put_on(owner)
    return made


def _create(options: Any, _: object, *, for_gloo: bool = False) -> GroupState:
    global _launched
    ranks, default = list(options.global_ranks_in_group), dist.group.WORLD
    parent = _worlds.get(default) if ranks else None
    if parent is not None:
        owner, group = parent, parent.world.process_set(ranks)
    else:
        is_launched = default is None and _is_job_of_halay_run(
            options.group_rank, options.group_size
        )
        owner = _launched or OwnedWorld(Member() if is_launched else _meet_through_store(options))
        group, _launched = owner.world.everyone(), None
    assert group is not None, "PyTorch makes a group only on its members"
    if for_gloo and (group.rank if default is None else default.rank()) == 0:
        _announce_replacement()
    _new_group.owner = owner
    state = (HalayBackend if can_subclass_backend() else HalayGroup)(group.rank, group.size)
    state.join(
        owner, group, _new_group.label, options.timeout, is_whole=parent is None, via_host=for_gloo
    )
    return state


def _meet_through_store(options: Any) -> Member:
    store, default = options.store, dist.group.WORLD

    def share(text: str | None) -> str:
        if text is not None:
            store.set(NAME, text)
        return str(store.get(NAME).decode())

    # A group that names no ranks of the default one may reach beyond the launcher's job.
    is_within_job = default is None or len(options.global_ranks_in_group) > 0
    size = str(options.group_size if default is None else default.size())
    is_local = os.environ.get("WORLD_SIZE") == os.environ.get("LOCAL_WORLD_SIZE") == size
    place = options.group_rank, options.group_size
    return Member((*place, share), is_open_store=True, is_on_one_host=is_within_job and is_local)
