"""The peers' best settings for the collectives other than allreduce, and for one small tensor.

Every MPI was tried in place and out of place, with and without the kernel's single copy (CMA), and
with another choice of algorithms; Horovod was tried on each back end, with cycles of 0 to 1 ms.
These are the configurations that won or tied at some size on 2 ranks.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from .peers import BOUND, MALLOC, NO_CMA, UNBOUND, horovod_on, mpi
from .running import Contender


@dataclass(frozen=True)
class Tuning:
    peer: str
    label: str
    flags: Sequence[str] = ()
    settings: Mapping[str, str] = field(default_factory=dict)
    variant: str = ""
    """What follows the collective's name in a form of peers/mpi_collectives.c."""


def _algorithm(collective: str, name: str) -> tuple[str, ...]:
    rules = ("--mca", "coll_tuned_use_dynamic_rules", "1")
    return (*rules, "--mca", f"coll_tuned_{collective}_algorithm", name)


MPICH_CMA = {"MPIR_CVAR_CH4_CMA_ENABLE": "1"}
COLLECTIVES = {
    "broadcast": (
        Tuning("openmpi4", "coll/sm", ("--mca", "coll_sm_priority", "100")),
        Tuning("openmpi4", "no CMA", NO_CMA[4]),
        Tuning("openmpi5", "linear, no CMA", NO_CMA[5] + _algorithm("bcast", "basic_linear")),
        Tuning("mpich5", "CMA", BOUND, MPICH_CMA),
    ),
    "allgather": (
        Tuning("openmpi4", "in place, no CMA", NO_CMA[4], variant="-in-place"),
        Tuning("openmpi5", "in place, no CMA", NO_CMA[5], variant="-in-place"),
        Tuning("mpich5", "in place", BOUND, variant="-in-place"),
    ),
    "alltoall": (
        Tuning("openmpi4", "no CMA", NO_CMA[4]),
        Tuning("openmpi5", "two-process, no CMA", NO_CMA[5] + _algorithm("alltoall", "two_proc")),
        Tuning("mpich5", "CMA", BOUND, MPICH_CMA),
        Tuning("mpich5", "in place, CMA", BOUND, MPICH_CMA, "-in-place"),
    ),
    "reduce-scatter": (
        Tuning(
            "openmpi4",
            "halving, no CMA",
            NO_CMA[4] + _algorithm("reduce_scatter_block", "recursive_halving"),
        ),
        Tuning("mpich5", "with counts", BOUND, variant="-counts"),
        Tuning("mpich5", "in place", BOUND, variant="-in-place"),
        Tuning("impi", "pairwise", (), {"I_MPI_ADJUST_REDUCE_SCATTER": "2"}, "-counts"),
    ),
}


def fastest_mpis(collective: str, ranks: int, sizes: Sequence[str]) -> Iterator[Contender]:
    for tuning in COLLECTIVES[collective]:
        flags, words = ["-np", str(ranks), *tuning.flags], [collective + tuning.variant, *sizes]
        yield mpi(tuning.peer, tuning.label, flags, {**tuning.settings, **MALLOC}, words)


def horovod_latency(ranks: int, size: int, *, tuned: bool) -> Iterator[Contender]:
    """Horovod summing one tensor of `size` bytes."""
    count, tensor = ["-np", str(ranks)], ["1", str(size)]
    if tuned:
        # Without yielding, the thread that never sleeps keeps its core for a whole time slice.
        flags, settings = [*count, "--mca", "mpi_yield_when_idle", "1"], {"HOROVOD_CYCLE_TIME": "0"}
        yield horovod_on("Open MPI 4", "no sleep, yielding", flags, settings, tensor)
    else:
        yield horovod_on("Open MPI 4", "default", [*count, *UNBOUND], {}, tensor)
        # Unbound, two busy threads sometimes share a core, and a call takes several time slices.
        yield horovod_on("MPICH", "default, bound", [*count, *BOUND], {}, tensor)
