"""Compiles the extension and the `halay` command into the wheel."""

from __future__ import annotations

import json
import os
import platform
import shutil
import subprocess
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CargoHook(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            raise SystemExit("halay cannot be installed as editable; leave out -e")
        if shutil.which("cargo") is None:
            raise SystemExit("building halay needs cargo on PATH; install Rust, or use a wheel")
        extension = self._compile("_native", "--package=halay-python", "--lib")
        command = self._compile("halay", "--package=halay-cli", "--bin=halay")
        build_data["force_include"][extension] = "halay/_native.abi3.so"
        build_data["shared_scripts"][command] = "halay"
        for licence in Path(self.root).parent.parent.glob("LICENSE-*"):
            build_data["extra_metadata"][str(licence)] = licence.name
        build_data["pure_python"] = False
        build_data["tag"] = f"cp39-abi3-linux_{platform.machine()}"

    def _compile(self, name: str, *selection: str) -> str:
        """Only the last link takes WHEEL_LINKER, so that other builds can share the rest."""
        linker = os.environ.get("WHEEL_LINKER")
        cargo = ["cargo", "rustc", "--release", "--message-format=json-render-diagnostics"]
        flags = ["-Cstrip=debuginfo", *([f"-Clinker={linker}"] if linker else [])]
        # The stable ABI needs no interpreter, and finding another would build PyO3 again.
        environment = {**os.environ, "PYO3_NO_PYTHON": "1"}
        command = [*cargo, *selection, "--", *flags]
        report = subprocess.check_output(command, cwd=self.root, env=environment)
        messages = map(json.loads, report.splitlines())
        built = [message for message in messages if message.get("target", {}).get("name") == name]
        return str(built[-1]["filenames"][0])
