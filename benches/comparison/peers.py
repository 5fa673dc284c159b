"""The peers' command lines: as they come, and with the settings that an expert would use.

No one configuration is best at every size, so all run, and the fastest at each size counts.
"""

import os
from collections.abc import Iterator, Mapping, Sequence

from .programs import ROOT, peer_directory
from .running import Contender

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
YIELDING = ("--oversubscribe", "--bind-to", "none", "--mca", "mpi_yield_when_idle", "1")

OPEN_MPI_TCP = (
    *("--mca", "pml", "ob1"),
    *("--mca", "btl", "tcp,self"),
    *("--mca", "btl_tcp_if_include", "lo"),
)
LIBFABRIC_TCP = {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
MPICH_TCP = {"MPIR_CVAR_NOLOCAL": "1", "MPIR_CVAR_CH4_NETMOD": "ofi", **LIBFABRIC_TCP}
INTEL_MPI_TCP = {"I_MPI_FABRICS": "ofi", "I_MPI_COLL_INTRANODE": "pt2pt", **LIBFABRIC_TCP}

# Horovod sleeps out a cycle of 1 ms, and copies tensors in and out of a 64 MiB fusion buffer.
# With a small buffer, only the small tensors are copied.
SHORT_CYCLE = {"HOROVOD_CYCLE_TIME": "0.1", **MALLOC}
SMALL_FUSION = {"HOROVOD_FUSION_THRESHOLD": str(1 << 20), **SHORT_CYCLE}


def every_mpi(ranks: int, sizes: Sequence[str], transport: str) -> Iterator[Contender]:
    """Open MPI, MPICH and Intel MPI running peers/mpi_allreduce.c."""
    tcp = transport == "tcp"
    yield from open_mpi(ranks, sizes, OPEN_MPI_TCP if tcp else (), shared_memory=not tcp)
    for name, peer, forcing, tuning in (
        ("MPICH", "mpich5", MPICH_TCP, ["-bind-to", "core"]),
        ("Intel MPI", "impi", INTEL_MPI_TCP, []),  # binds by default
    ):
        launch, program = [_launcher(peer), "-np", str(ranks)], [_program(peer), *sizes]
        settings = {**_path(peer), **(forcing if tcp else {})}
        yield Contender(f"{name}, default", [*launch, *program], settings)
        yield Contender(f"{name}, tuned", [*launch, *tuning, *program], settings | MALLOC)


def open_mpi(
    ranks: int, sizes: Sequence[str], flags: Sequence[str], *, shared_memory: bool
) -> Iterator[Contender]:
    """Both major versions running peers/mpi_allreduce.c, with `flags` in every configuration."""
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
            command = [_launcher(peer), "-np", str(ranks), *flags, *tuning, _program(peer), *sizes]
            yield Contender(f"Open MPI {version}, {label}", command, {**AS_ROOT, **settings})


def horovod(ranks: int) -> Iterator[Contender]:
    """Horovod's three back ends running peers/horovod_step.py.

    The MPIs' own launchers stand in for horovodrun, which spends seconds before calling them.
    """
    on_mpich, from_source = peer_directory("horovod"), peer_directory("horovod-openmpi")
    script, count = str(ROOT / "benches/peers/horovod_step.py"), ["-np", str(ranks)]
    step = [str(from_source / "bin/python"), script]

    launch = [_launcher("openmpi4"), *count]
    unbound = [*launch, "--bind-to", "none"]  # as horovodrun has it
    ring = [*launch, *SEGMENTED_RING]
    for label, command, settings in (
        ("default", unbound, {}),
        ("tuned ring", [*unbound, *SEGMENTED_RING], SHORT_CYCLE),
        ("tuned ring, small fusion", ring, SMALL_FUSION),
        ("tuned ring, small fusion, no CMA", [*ring, *NO_CMA[4]], SMALL_FUSION),
    ):
        yield Contender(f"Horovod on Open MPI 4, {label}", [*command, *step], AS_ROOT | settings)

    launch = [_launcher("horovod"), *count]
    mpich_step = [str(on_mpich / "bin/python"), script]
    yield Contender("Horovod on MPICH, default", [*launch, *mpich_step])
    yield Contender(
        "Horovod on MPICH, tuned", [*launch, "-bind-to", "core", *mpich_step], SMALL_FUSION
    )

    gloo = [str(from_source / "bin/horovodrun"), "--gloo", "--network-interface", "lo", *count]
    yield Contender("Horovod on Gloo, default", [*gloo, *step])
    yield Contender("Horovod on Gloo, tuned", [*gloo, *step], SMALL_FUSION)


def _launcher(peer: str) -> str:
    return "mpiexec.openmpi" if peer == "openmpi4" else str(peer_directory(peer) / "bin/mpiexec")


def _program(peer: str) -> str:
    return str(peer_directory(peer) / "bin/mpi_allreduce")


def _path(peer: str) -> dict[str, str]:
    """Intel's mpiexec looks for its proxy on PATH."""
    return {"PATH": f"{peer_directory(peer) / 'bin'}{os.pathsep}{os.defpath}"}
