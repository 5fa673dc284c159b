"""Failures that end a job of the back end, one after another, on 2 ranks under `halay run`."""

import os
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import halay.torch

RANK = int(os.environ["RANK"])
HERE = r"\(failing_groups.py:\d+\)"


def fails(pattern, call):
    with pytest.raises(RuntimeError, match=pattern) as caught:
        call()
    assert "(call " not in str(caught.value)


def different_calls():
    group, tensor = dist.new_group(group_desc="dp"), torch.ones(2, 3)
    listed = r"(?=.*all_reduce \(sum of 6 f32\) on rank 0)(?=.*barrier on rank 1)"
    if RANK == 0:
        own = rf'all_reduce of \[2, 3\] in group "dp" {HERE}: '
        fails(own + listed, lambda: dist.all_reduce(tensor, group=group))
    else:
        fails(f'barrier in group "dp" {HERE}: {listed}', lambda: dist.barrier(group))


def different_lengths():
    work = dist.all_reduce(torch.ones(RANK + 1), async_op=True)
    fails(f"{HERE}: Mismatched calls: ranks disagree on the length", work.get_future().wait)


def different_splits():
    sizes = [[1, 1], [2, 1]][RANK]
    call = lambda: dist.all_to_all_single(torch.ones(sum(sizes)), torch.ones(2), sizes, [1, 1])  # noqa: E731
    pattern = r"rank 1 .* is for \[2, 1\] elements from the ranks, and they sent \[1, 1\]"
    fails(pattern, lambda: (call(), dist.barrier()))


def a_timeout():
    group = dist.new_group(timeout=timedelta(seconds=0.5), group_desc="slow")
    pattern = r'waited 0.\d s for rank 1 in barrier in group "slow".* timeout of that group'
    fails(pattern, lambda: dist.barrier(group) if RANK == 0 else dist.recv(torch.ones(1), 0))


def an_uncaught_exception():
    if RANK == 0:
        fails("rank 1 .* gave up: KeyError: 'shard'", dist.barrier)
    else:
        sys.excepthook(KeyError, KeyError("shard"), None)


for failure in (
    different_calls,
    different_lengths,
    different_splits,
    a_timeout,
    an_uncaught_exception,
):
    dist.init_process_group("halay")
    failure()
    dist.destroy_process_group()
assert not halay.torch.distributed._world._open_groups
