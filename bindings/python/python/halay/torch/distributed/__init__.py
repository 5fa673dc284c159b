"""The `torch.distributed` back end named "halay".

```python
import halay.torch

torch.distributed.init_process_group("halay")
```

It has every call that Gloo has, on the same types. It adds `PREMUL_SUM`, `AVG` for integers, lists
of uneven tensors, a group's `split_group`, `_coalescing_manager` with a device, and float8 for
calls that only move bytes.

## Starting

- Under `halay run`, ranks meet through the launcher, which sets torchrun's variables. Rank 0 serves
  PyTorch's store over Halay's own links. The store's port is opened only if another back end needs
  it.
- Under `mpirun` or `srun` with no `MASTER_ADDR`, ranks meet through that launcher, and `LOCAL_RANK`
  is set for the script. The store is served in the same way, but other back ends cannot start.
- With `torchrun`, `MASTER_ADDR`, `init_method` or `store`, ranks meet through PyTorch's own store.
  Every host then needs the same key file or `HALAY_SECRET`.

## Replacing Gloo

With `halay run --replace-gloo` or `HALAY_REPLACE_GLOO=1`, every group that asks for Gloo is
Halay's, and rank 0 says so once. `dist.get_backend()` still returns `"gloo"`, and tensors on a GPU
go through host memory, as with Gloo.

Making a group is an error where it cannot be replaced: with a PyTorch older than 2.14, with
`ProcessGroupGloo(...)` made directly, and with `TORCH_DISTRIBUTED_DEBUG=DETAIL`. The flag also
makes it an error if the program's Python lacks Halay. The variable alone cannot, since no code of
Halay's then runs.

## Calls

- A call on single dense tensors writes straight into them. A call on a list with a tensor for each
  rank, or on a tensor that is not contiguous, copies once. Either finishes whether or not you wait
  for it.
- The calls of one group run in order. A call whose tensor is still in use by an earlier call first
  waits for that call.
- A receive must have as many bytes as the message, and must be on a GPU if the message is. A tensor
  that is not contiguous is filled by `wait()`.
- On a GPU, waits, polls and futures treat streams as NCCL's back end does.
- `all_to_all_single` takes split sizes on all ranks, or on none.
- `destroy_process_group` does not wait. The group's memory, threads and descriptors are freed once
  all its ranks have called it. A rank may be in 1,023 groups at a time.
- PyTorch allows `dist.split_group` only with a GPU. On the CPU, call the group's own `split_group`.

## Errors

A mismatch between the ranks' calls ends all of the job's groups. So does a call that has waited for
the group's `timeout` with nothing moving, or for a shorter `HALAY_STALL_TIMEOUT` that you have set.
An `irecv` may stay open for any time, since its clock starts with `wait()`. An uncaught exception
is quoted on the other ranks.

The group stays usable after refused arguments, a message of the wrong length, a failed
`monitored_barrier`, or the timeout of `work.wait(timeout)`.

## PyTorch 2.1 to 2.13

Their dispatcher cannot call a back end that is written in Python, so Halay is the whole process
group. It takes the tensors of every device, even under `"cpu:halay,cuda:nccl"`. These do not work:
`monitored_barrier`, `split_group`, `torch.compile` around DDP, DDP's built-in FP16 hook and
`async_save`.
"""

from halay.torch.distributed._start import register
from halay.torch.distributed._world import counters

__all__ = ["counters", "register"]
