"""A failure at a chosen call, the same on all ranks, after which the job still works."""

from contextlib import contextmanager

from halay import _process_sets
from halay.exceptions import HalayError


@contextmanager
def broadcasts_fail_after(count):
    channel = _process_sets.channel_of(_process_sets.global_process_set)
    group, left = channel.group, iter(range(count))

    class Failing:
        def __getattr__(self, name):
            if name == "broadcast" and next(left, None) is None:
                raise HalayError("a rank is lost")
            return getattr(group, name)

    channel.group = Failing()
    try:
        yield
    finally:
        channel.group = group
