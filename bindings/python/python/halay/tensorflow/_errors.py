"""What an eager call raises: the class that Horovod's operation would, and Halay's own too."""

from __future__ import annotations

import tensorflow as tf

from halay import _plans
from halay.exceptions import HalayError


class InvalidArgumentError(tf.errors.InvalidArgumentError, ValueError):  # type: ignore[misc]
    """This rank's arguments were refused."""


class FailedPreconditionError(tf.errors.FailedPreconditionError, HalayError):  # type: ignore[misc]
    """The ranks' calls do not match."""


class UnknownError(tf.errors.UnknownError, HalayError):  # type: ignore[misc]
    """Any other failure, such as a lost rank."""


_CLASSES: dict[int, type[tf.errors.OpError]] = {
    _plans.INVALID_ARGUMENT: InvalidArgumentError,
    _plans.FAILED_PRECONDITION: FailedPreconditionError,
    _plans.UNKNOWN: UnknownError,
}


def in_both_classes(error: Exception) -> Exception:
    """TensorFlow's own errors stay as they are."""
    failure = _plans.failure_behind(error)
    if failure is None:
        return error
    both: Exception = _CLASSES[_plans.status_code(failure)](None, None, str(failure))
    vars(both).update(vars(failure))
    return both
