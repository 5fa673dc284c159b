"""The command lines of TensorFlow's own ways to exchange gradients, and of Halay's from it."""

from collections.abc import Iterator, Mapping

from .peers import MALLOC
from .programs import ROOT, halay_with
from .running import Contender

REPEATS = 3


def halay_allreduce() -> Contender:
    return _step("Halay", {}, "halay")


def halay_tape() -> Contender:
    """A difference of two times needs more repeats."""
    return _step("Halay", {"REPEATS": "9"}, "tape")


def mirrored() -> Iterator[Contender]:
    name = "MultiWorkerMirroredStrategy"
    yield _step(f"{name}, packs of 16 MiB", {}, "mirrored", "16")
    # Packs of 1, 32 and 128 MiB were slower.
    for size in ("4", "8", "16"):
        yield _step(f"{name}, packs of {size} MiB, tuned malloc", MALLOC, "mirrored", size)


def parameter_server() -> Iterator[Contender]:
    yield _step("TensorFlow over gRPC", {}, "ps")
    yield _step("TensorFlow over gRPC, tuned malloc", MALLOC, "ps")


def _step(name: str, settings: Mapping[str, str], *arguments: str) -> Contender:
    python = halay_with("tensorflow-cpu==2.22.0") / "python"
    command = [str(python), str(ROOT / "benches/peers/tensorflow_step.py"), *arguments]
    return Contender(name, command, {"REPEATS": str(REPEATS), **settings})
