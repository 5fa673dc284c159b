"""The framework on which Keras runs. The other one is never imported."""

from __future__ import annotations

from importlib import import_module
from typing import Any

import keras

if tuple(map(int, keras.__version__.split(".")[:2])) < (3, 7):
    raise ImportError(f"halay.keras needs Keras 3.7, and this is {keras.__version__}; upgrade it")
NAME: str = keras.backend.backend()
if NAME not in ("tensorflow", "torch"):
    raise ImportError(
        f"halay.keras does not work on {NAME}; set KERAS_BACKEND to tensorflow or torch"
    )

framework: Any = import_module(f"halay.{NAME}")
"""Its collectives, which take the same keywords on both."""
backend: Any = import_module(f"halay.keras._on_{NAME}")
"""What differs between them."""
