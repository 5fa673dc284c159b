"""The Keras that the program uses, which TensorFlow lets it choose by an environment variable."""

from __future__ import annotations

import os
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any


def _uses_tf_keras() -> bool:
    is_asked_for = os.environ.get("TF_USE_LEGACY_KERAS") in ("true", "True", "1")
    # Other libraries set that variable too, so a program that has imported `keras` keeps it.
    is_other_in_use = "keras" in sys.modules and int(sys.modules["keras"].__version__[0]) > 2
    return is_asked_for and not is_other_in_use and find_spec("tf_keras") is not None


keras: Any = import_module("tf_keras" if _uses_tf_keras() else "keras")
VERSION = tuple(map(int, keras.__version__.split(".")[:2]))
