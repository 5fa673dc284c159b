"""What the operations in TensorFlow's graphs and JAX's programs share: their text, and failures."""

from __future__ import annotations

import json
import operator
import threading
from typing import Any

from halay._basics import Sum
from halay._compression import Codec
from halay._eager import Scales
from halay._process_sets import ProcessSet
from halay.exceptions import HalayError

VERSION = 1
"""Saved graphs hold plans. `src/graph/plan.rs` reads them."""
UNSCALED = (1.0, 1.0)

# The status codes of TensorFlow and XLA, as Horovod uses them.
UNKNOWN, INVALID_ARGUMENT, FAILED_PRECONDITION = 2, 3, 9
_CAUSES_KEPT = 64

_lock = threading.Lock()
_failures: dict[str, Exception] = {}


def write_plan(
    operation: str,
    name: str | None,
    process_set: ProcessSet,
    *,
    op: int = Sum,
    scales: Scales = UNSCALED,
    root_rank: int = 0,
    codec: Codec = None,
    has_splits: bool = False,
    refusals: int = 0,
    is_eager: bool = False,
    thread: int = 0,
) -> str:
    compression, residuals = codec or (None, [])
    plan: dict[str, Any] = {
        "version": VERSION,
        "operation": operation,
        "name": name,
        "ranks": process_set._key(),
        "op": operator.index(op),
        "scales": [repr(float(scale)) for scale in scales],
        "root_rank": operator.index(root_rank),
        "compression": compression,
        "residuals": [residual.number for residual in residuals],
        "has_splits": has_splits,
        "refusals": refusals,
        "is_eager": is_eager,
        "thread": thread,
    }
    return json.dumps(plan)


def status_code(error: BaseException) -> int:
    if isinstance(error, ValueError):
        return INVALID_ARGUMENT
    is_mismatch = isinstance(error, HalayError) and error.kind == "Mismatch"
    return FAILED_PRECONDITION if is_mismatch else UNKNOWN


def note_failure(error: Exception) -> tuple[int, str]:
    """The extension calls it. A framework keeps only the code and the text that it returns."""
    # When a rank is lost, every call of a step fails with one cause after its own name.
    cause = str(error).partition('": ')[2] or str(error)
    with _lock:
        _failures.pop(cause, None)
        _failures[cause] = error.with_traceback(None)
        if len(_failures) > _CAUSES_KEPT:
            del _failures[next(iter(_failures))]
    return status_code(error), str(error)


def failure_behind(error: BaseException) -> Exception | None:
    """Halay's exception, if `error` is what a framework has made of one."""
    text = str(error)
    with _lock:
        return next((_failures[cause] for cause in reversed(_failures) if cause in text), None)
