"""The peers' command lines: as they come, and with the settings that an expert would use.

No one configuration is best at every size, so all run, and the fastest at each size counts.
"""

import os
from collections.abc import Iterator, Mapping, Sequence

from .programs import ROOT, peer_directory
from .running import Contender

MPI_NAMES = {
    "openmpi4": "Open MPI 4",
    "openmpi5": "Open MPI 5",
    "mpich5": "MPICH",
    "impi": "Intel MPI",
    "oneccl": "oneCCL",
}

# The MPIs allocate scratch memory in each call, which malloc would map and fault in afresh.
MALLOC = {"MALLOC_MMAP_THRESHOLD_": "2000000000", "MALLOC_TRIM_THRESHOLD_": "2000000000"}

AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
SEGMENTED_RING = (
    *("--mca", "coll_tuned_use_dynamic_rules", "1"),
    *("--mca", "coll_tuned_allreduce_algorithm", "5"),
    *("--mca", "coll_tuned_allreduce_algorithm_segmentsize", "1048576"),
)
# Two copies through shared memory often beat the kernel's single one, cross-memory attach.
NO_CMA = {4: ("--mca", "btl_vader_single_copy_mechanism", "none"), 5: ("--mca", "smsc", "^cma")}
UCC = ("--mca", "coll_ucc_enable", "1", "--mca", "coll_ucc_priority", "100")
# It reduces within each host first, and stands aside in a job on one.
HAN = ("--mca", "coll_han_priority", "100")
# oneCCL's own start-up refuses a host that has only loopback.
START_BY_MPI = {"CCL_KVS_MODE": "mpi"}
BOUND = ("-bind-to", "core")  # for MPICH; the others bind by default
UNBOUND = ("--bind-to", "none")  # as horovodrun has Open MPI
YIELDING = ("--oversubscribe", "--bind-to", "none", "--mca", "mpi_yield_when_idle", "1")
INTEL_MPI_YIELDING = {"I_MPI_PIN": "0", "I_MPI_THREAD_YIELD": "2"}

OPEN_MPI_TCP = (
    *("--mca", "pml", "ob1"),
    *("--mca", "btl", "tcp,self"),
    *("--mca", "btl_tcp_if_include", "lo"),
)
UCX_TCP = {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo"}
LIBFABRIC_TCP = {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
MPICH_TCP = {"MPIR_CVAR_NOLOCAL": "1", "MPIR_CVAR_CH4_NETMOD": "ofi", **LIBFABRIC_TCP}
INTEL_MPI_TCP = {"I_MPI_FABRICS": "ofi", "I_MPI_COLL_INTRANODE": "pt2pt", **LIBFABRIC_TCP}

# Horovod sleeps out a cycle of 1 ms, and copies tensors in and out of a 64 MiB fusion buffer.
# With a small buffer, only the small tensors are copied.
SHORT_CYCLE = {"HOROVOD_CYCLE_TIME": "0.1", **MALLOC}
SMALL_FUSION = {"HOROVOD_FUSION_THRESHOLD": str(1 << 20), **SHORT_CYCLE}


def every_mpi(ranks: int, sizes: Sequence[str], transport: str) -> Iterator[Contender]:
    """Open MPI, UCC, MPICH, Intel MPI and oneCCL running peers/mpi_collectives.c."""
    tcp, count = transport == "tcp", ["-np", str(ranks)]
    flags = OPEN_MPI_TCP if tcp else ()
    yield from open_mpi(ranks, sizes, flags, shared_memory=not tcp)
    yield mpi("openmpi5", "UCC", [*count, *flags, *UCC], MALLOC | (UCX_TCP if tcp else {}), sizes)
    for peer, forcing, tuning in (("mpich5", MPICH_TCP, BOUND), ("impi", INTEL_MPI_TCP, ())):
        settings = forcing if tcp else {}
        yield mpi(peer, "default", count, settings, sizes)
        yield mpi(peer, "tuned", [*count, *tuning], settings | MALLOC, sizes)
    settings = START_BY_MPI | MALLOC | (INTEL_MPI_TCP if tcp else {})
    yield mpi("oneccl", "tuned malloc", count, settings, sizes)
    yield mpi("oneccl", "tuned ring", count, settings | {"CCL_ALLREDUCE": "ring"}, sizes)


def crowded_mpis(ranks: int, sizes: Sequence[str]) -> Iterator[Contender]:
    """Those that can be told to yield. MPICH spins, and takes milliseconds for 8 B."""
    yield from open_mpi(ranks, sizes, YIELDING, shared_memory=True)
    yield mpi("impi", "yielding", ["-np", str(ranks)], INTEL_MPI_YIELDING | MALLOC, sizes)


def open_mpi(
    ranks: int, sizes: Sequence[str], flags: Sequence[str], *, shared_memory: bool
) -> Iterator[Contender]:
    """Both major versions running peers/mpi_collectives.c, with `flags` in every configuration."""
    for version, no_cma in NO_CMA.items():
        peer = f"openmpi{version}"
        tunings: dict[str, tuple[Sequence[str], Mapping[str, str]]] = {
            "default": ((), {}),
            "tuned malloc": ((), MALLOC),
            "tuned ring": (SEGMENTED_RING, MALLOC),
        }
        if shared_memory:
            tunings["tuned ring, no CMA"] = (SEGMENTED_RING + no_cma, MALLOC)
        for label, (tuning, settings) in tunings.items():
            yield mpi(peer, label, ["-np", str(ranks), *flags, *tuning], settings, sizes)


def horovod(ranks: int) -> Iterator[Contender]:
    """Horovod's three back ends running ResNet-50's step."""
    for back_end, label, flags, settings in (
        ("Open MPI 4", "default", UNBOUND, {}),
        ("Open MPI 4", "tuned ring", UNBOUND + SEGMENTED_RING, SHORT_CYCLE),
        ("Open MPI 4", "tuned ring, small fusion", SEGMENTED_RING, SMALL_FUSION),
        (
            "Open MPI 4",
            "tuned ring, small fusion, no CMA",
            SEGMENTED_RING + NO_CMA[4],
            SMALL_FUSION,
        ),
        (
            "Open MPI 4",
            "tuned ring, small fusion, no sleep",
            (*SEGMENTED_RING, "--mca", "mpi_yield_when_idle", "1"),
            SMALL_FUSION | {"HOROVOD_CYCLE_TIME": "0"},
        ),
        ("MPICH", "default", (), {}),
        ("MPICH", "tuned", BOUND, SMALL_FUSION),
        ("Gloo", "default", (), {}),
        ("Gloo", "tuned", (), SMALL_FUSION),
    ):
        yield horovod_on(back_end, label, ["-np", str(ranks), *flags], settings)


def horovod_on(
    back_end: str,
    label: str,
    flags: Sequence[str],
    settings: Mapping[str, str],
    arguments: Sequence[str] = (),
) -> Contender:
    """One back end running peers/horovod_step.py.

    The MPIs' own launchers stand in for horovodrun, which spends seconds before calling them.
    """
    programs = peer_directory("horovod" if back_end == "MPICH" else "horovod-openmpi") / "bin"
    if back_end == "Gloo":
        launch = [str(programs / "horovodrun"), "--gloo", "--network-interface", "lo"]
    elif back_end == "MPICH":
        launch = [_launcher("horovod")]
    else:
        launch, settings = [_launcher("openmpi4")], {**AS_ROOT, **settings}
    step = [str(programs / "python"), str(ROOT / "benches/peers/horovod_step.py"), *arguments]
    return Contender(f"Horovod on {back_end}, {label}", [*launch, *flags, *step], settings)


def mpi(
    peer: str, label: str, flags: Sequence[str], settings: Mapping[str, str], words: Sequence[str]
) -> Contender:
    """One MPI, by its name in peers/install, running peers/mpi_collectives.c with `words`."""
    needed = AS_ROOT if peer.startswith("openmpi") else _path(peer)
    command = [_launcher(peer), *flags, _program(peer), *words]
    return Contender(f"{MPI_NAMES[peer]}, {label}", command, {**needed, **settings})


def _launcher(peer: str) -> str:
    return "mpiexec.openmpi" if peer == "openmpi4" else str(peer_directory(peer) / "bin/mpiexec")


def _program(peer: str) -> str:
    return str(peer_directory(peer) / "bin/mpi_collectives")


def _path(peer: str) -> dict[str, str]:
    """Intel's mpiexec looks for its proxy on PATH."""
    return {"PATH": f"{peer_directory(peer) / 'bin'}{os.pathsep}{os.defpath}"}
