"""The framework on which Keras runs. The others are never imported."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from halay.keras._library import VERSION, keras

NAME: str = keras.backend.backend()
_KIND = "keras2" if VERSION < (3,) else NAME
_OLDEST = {"keras2": (2, 15), "tensorflow": (3, 7), "torch": (3, 7), "jax": (3, 16)}
if _KIND not in _OLDEST:
    raise ImportError(
        f"halay.keras does not work on {NAME}; set KERAS_BACKEND to tensorflow, torch or jax"
    )
if _OLDEST[_KIND] > VERSION:
    raise ImportError(
        f"on {NAME}, halay.keras needs Keras {'.'.join(map(str, _OLDEST[_KIND]))}, and this is "
        f"{keras.__version__}; upgrade it"
    )

framework: Any = import_module(f"halay.{NAME}")
"""Its collectives, which take the same keywords on all."""
backend: Any = import_module(f"halay.keras._on_{_KIND}")
"""What differs between Keras 2 and the back ends of Keras 3. Each module has the same names."""
ops: Any = backend.ops
