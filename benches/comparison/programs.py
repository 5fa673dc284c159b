"""Builds Halay and installs the peers."""

import json
import os
import subprocess
from functools import cache
from pathlib import Path

from . import ComparisonError

ROOT = Path(__file__).resolve().parents[2]


@cache
def rust_programs() -> dict[str, str]:
    """Builds `halay` and `mnist` in release mode, and returns their paths by those names."""
    build = ("cargo", "build", "--release", "-p", "halay-cli", "-p", "mnist")
    output = _output_of(*build, "--message-format=json-render-diagnostics")
    messages = map(json.loads, output.splitlines())
    return {Path(path).name: path for message in messages if (path := message.get("executable"))}


@cache
def peer_directory(name: str) -> Path:
    """Installs a peer unless it is there already, and returns its directory."""
    return Path(_output_of(ROOT / "benches/peers/install", name).strip())


@cache
def core_distance() -> str:
    """Builds peers/core_distance.c, and returns its path."""
    program = ROOT / "target/core_distance"
    program.parent.mkdir(exist_ok=True)
    _output_of("cc", "-O2", "-pthread", "benches/peers/core_distance.c", "-o", program)
    return str(program)


@cache
def wheel() -> str:
    """Builds Halay's wheel, unless $WHEEL names one, and returns its path."""
    return os.environ.get("WHEEL") or _output_of(ROOT / "bindings/python/build-wheel").strip()


@cache
def halay_over(peer: str) -> Path:
    """The programs of an environment that adds Halay and halay-horovod to a peer's PyTorch."""
    directory = ROOT / f"target/python/compare-{peer}"
    python = f"PYTHON={peer_directory(peer) / 'bin/python'}"
    _output_of("env", python, ROOT / "scripts/python-env", directory, "cloudpickle")
    return _add_halay(directory)


@cache
def halay_with(requirement: str) -> Path:
    """The programs of an environment that has Halay and a package from PyPI."""
    directory = ROOT / f"target/python/compare-{requirement.partition('=')[0]}"
    _output_of(ROOT / "scripts/python-env", directory, "cloudpickle", requirement)
    return _add_halay(directory)


def _add_halay(directory: Path) -> Path:
    install = ("install", "--disable-pip-version-check", "--force-reinstall", "--no-deps")
    _output_of(directory / "bin/pip", *install, wheel(), ROOT / "bindings/horovod")
    return directory / "bin"


def fashion_mnist() -> Path:
    """Fetches the data unless it is there already, and returns its directory."""
    directory = ROOT / "target/fashion-mnist"
    _output_of(ROOT / "scripts/fetch-mnist", directory)
    return directory


def halay_version() -> str:
    """The command's name and version, and the commit if this is a git checkout."""
    version = _output_of(rust_programs()["halay"], "--version").strip()
    if not (ROOT / ".git").exists():
        return version
    return f"{version} ({_output_of('git', 'describe', '--always', '--dirty').strip()})"


def _output_of(*command: str | Path) -> str:
    try:
        return subprocess.check_output(command, cwd=ROOT, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise ComparisonError(f"preparing failed: {' '.join(map(str, command))}") from error
