"""The command lines. Open MPI's launcher starts all of them, unpinned."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from comparison.peers import AS_ROOT, HAN, MALLOC, SEGMENTED_RING, UCC, YIELDING
from comparison.programs import ROOT, peer_directory, rust_programs
from comparison.running import Contender

from .lab import NAME, NETLAB, Lab, on

# Long enough that the limiter's burst of 256 KiB adds under 1% to a rate.
REPEAT_MS = 400
FEWEST_TIMED_CALLS = 3
# Whatever runs this soon after PyTorch has exited is some 3% slower.
AFTER_PYTORCH_S = 15
FORCED = "Halay, forced to"
PLAIN_RING = (*SEGMENTED_RING[:3], "--mca", "coll_tuned_allreduce_algorithm", "4")


@dataclass(frozen=True)
class Entry:
    contender: Contender
    calls: int
    """All that it makes at a size, timed or not, if it times the fewest."""
    reno: bool = False
    """Whether the hosts' TCP is switched to Reno for it. Halay does as much for itself."""
    settle_s: float = 0
    """How long to leave the machine alone afterwards."""


def halay(lab: Lab, name: str = "Halay", **settings: str) -> Entry:
    sizes = ",".join(_sizes(lab))
    program = [rust_programs()["halay"], "bench", "allreduce", "--sizes", sizes, "--json"]
    program += ["--in-place-only", "-w", "2", "--repeats", "1", "--repeat-ms", str(REPEAT_MS)]
    return Entry(launched(name, lab, "mpiexec.openmpi", program, settings), calls=9)


def forced(lab: Lab) -> Iterator[Entry]:
    """The other algorithms put more bytes through the busiest card."""
    for name in ("circulant", "ring"):
        yield halay(lab, f"{FORCED} {name}", HALAY_ALGO=name)


def open_mpi(lab: Lab) -> Iterator[Entry]:
    cards = ("--mca", "pml", "ob1", "--mca", "btl_tcp_if_include", ",".join(lab.cards))
    # UCX would take the hosts for one machine, and try shared memory between them.
    settings = {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": ",".join(lab.cards), **MALLOC}
    for version in (4, 5):
        peer = peer_directory(f"openmpi{version}")
        launcher = "mpiexec.openmpi" if version == 4 else str(peer / "bin/mpiexec")
        tunings: dict[str, Sequence[str]]
        tunings = {"default": (), "ring": PLAIN_RING, "segmented": SEGMENTED_RING}
        if version == 5:
            tunings |= {"UCC": UCC} | ({"han": HAN} if lab.ranks_per_host > 1 else {})
        for label, tuning in tunings.items():
            name = f"Open MPI {version}, {label}"
            program = [f"{peer}/bin/mpi_collectives", *_sizes(lab)]
            contender = launched(name, lab, launcher, [*cards, *tuning, *program], settings)
            yield from _either_way(contender, calls=9)


def gloo(lab: Lab) -> Iterator[Entry]:
    python = peer_directory("pytorch") / "bin/python"
    settings = {"MASTER_ADDR": f"{NAME}1", "MASTER_PORT": "29500", **MALLOC}
    settings["GLOO_SOCKET_IFNAME"] = ",".join(lab.cards)
    program = [str(python), str(ROOT / "benches/peers/gloo_allreduce.py"), *_sizes(lab)]
    for entry in _either_way(launched("Gloo", lab, "mpiexec.openmpi", program, settings), calls=5):
        yield replace(entry, settle_s=AFTER_PYTORCH_S)


def launched(
    name: str, lab: Lab, launcher: str, program: Sequence[str], settings: Mapping[str, str]
) -> Contender:
    hosts = ",".join(f"{NAME}{host + 1}:{lab.ranks_per_host}" for host in range(lab.hosts))
    flags = ["-np", str(lab.ranks), "-H", hosts, "--mca", "plm_rsh_agent", f"{NETLAB} rsh"]
    for variable, value in {"REPEATS": "1", "REPEAT_MS": str(REPEAT_MS), **settings}.items():
        flags += ["-x", f"{variable}={value}"]
    return Contender(name, on(1, launcher, *flags, *YIELDING, *program), AS_ROOT)


def _sizes(lab: Lab) -> list[str]:
    return [str(size) for size in lab.sizes.values()]


def _either_way(contender: Contender, calls: int) -> Iterator[Entry]:
    yield Entry(contender, calls)
    renamed = Contender(f"{contender.name}, on Reno", contender.command, contender.settings)
    yield Entry(renamed, calls, reno=True)
