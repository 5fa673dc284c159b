"""Frozen: the names and signatures of release 0.1.0, which users' programs rely on."""

import runpy
from pathlib import Path

# On the path, the checker's folder would also offer the tests' `torch` as a package.
check = runpy.run_path(str(Path(__file__).parents[2] / "released_api.py"))["check"]


def test_names_and_signatures():
    check("halay.tensorflow", "halay.tensorflow.elastic", "halay.tensorflow.keras")
    check("halay.keras", "halay.keras.callbacks", "halay.keras.elastic")
