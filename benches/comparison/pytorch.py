"""The command lines of Halay from PyTorch, and of Gloo."""

from collections.abc import Iterator, Mapping, Sequence

from .peers import MALLOC
from .programs import ROOT, halay_over
from .running import Contender


def halay_as_horovod(ranks: int, arguments: Sequence[str] = ()) -> Contender:
    """Halay running peers/horovod_step.py, on the PyTorch that Horovod has."""
    programs = halay_over("horovod")
    launch = [str(programs / "horovodrun"), "-np", str(ranks), str(programs / "python")]
    return Contender("Halay", [*launch, str(ROOT / "benches/peers/horovod_step.py"), *arguments])


def ddp_on_halay(ranks: int) -> Contender:
    return _ddp("Halay", "halay", ranks, {})


def ddp_on_gloo(ranks: int) -> Iterator[Contender]:
    yield _ddp("Gloo, default", "gloo", ranks, {"GLOO_SOCKET_IFNAME": "lo"})
    yield _ddp("Gloo, tuned malloc", "gloo", ranks, {"GLOO_SOCKET_IFNAME": "lo", **MALLOC})
    yield _ddp("Gloo, two connections", "gloo", ranks, {"GLOO_SOCKET_IFNAME": "lo,lo", **MALLOC})


def _ddp(name: str, back_end: str, ranks: int, settings: Mapping[str, str]) -> Contender:
    program = [str(halay_over("pytorch") / "python"), str(ROOT / "benches/peers/ddp_step.py")]
    return Contender(name, [*program, back_end, str(ranks)], settings)
