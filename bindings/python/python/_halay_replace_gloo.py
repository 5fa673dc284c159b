"""With `HALAY_REPLACE_GLOO`, imports `halay.torch` as soon as PyTorch is, which replaces Gloo.

Python runs this as it starts, through the `.pth` file of the same name. It lies outside the package
so that a process which never imports PyTorch loads nothing of Halay's.
"""

from __future__ import annotations

import importlib
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _AfterTorch:
    """Finds `torch` as Python would have, with a loader that then goes on to Halay."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "torch":
            return None
        # Libraries also ask for the spec only to see whether PyTorch is installed, so this stays.
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, None) for finder in others)), None)
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_replace(module: ModuleType) -> None:
                execute(module)
                if module.distributed.is_available():
                    importlib.import_module("halay.torch")

            loader.exec_module = execute_and_replace
        return spec


IS_ASKED_FOR = os.environ.get("HALAY_REPLACE_GLOO", "").strip().lower() not in (
    "",
    "0",
    "false",
    "no",
    "off",
)
if IS_ASKED_FOR and "torch" not in sys.modules:
    sys.meta_path.insert(0, _AfterTorch())
