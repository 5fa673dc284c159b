"""Horovod's names for Halay. This is halay-horovod, and not the Horovod project.

Each module re-exports the names of the `halay` module that it stands for. This page lists every
known difference from Horovod 0.28.1 that `docs/horovod.md` does not: here for the calls that all
frameworks share, and below for each framework.

**Calls that fail or hang in Horovod, and work in Halay:**

- bfloat16 and bool tensors, and the allreduce of 8- and 16-bit integers. Bool on a GPU needs a
  PyTorch later than 2.1.
- Tensors that are not contiguous, and `splits` of any integer type.
- The gradient of an `alltoall` that leaves rows over, which is zero for those rows.
- A prescaled `reducescatter` that is larger than the fusion buffer.
- Adasum in any process set, and on a number of ranks that is not a power of two.
- `broadcast_object` with None on the other ranks.
- Calls with no name after a `join`, or after calls in a process set.
- `add_process_set` without `HOROVOD_DYNAMIC_PROCESS_SETS`, and `start_timeline` without
  `HOROVOD_TIMELINE`.
- `init` after `shutdown`, under any launcher.

**Other differences:**

- An integer `Average` divides the exact sum and truncates. Horovod multiplies by a rounded 1/n, so
  that 49 ranks which each hold 1 get 0.
- `mpi_built`, `mpi_enabled`, `gloo_built`, `gloo_enabled`, `ccl_built`, `ddl_built` and
  `rocm_built` return False. In `horovod.common.util`, `mpi_built` and `gloo_built` return True,
  since both launches work. `cuda_built` returns True, `nccl_built` returns 0, and
  `mpi_threads_supported` raises ValueError.
- `HorovodInternalError` is `HalayError`, which has `kind` and `rank`. `HorovodVersionMismatchError`
  is never raised.
- A mismatch names the ranks as well as the values. `elastic.run` raises it, where Horovod retries.
- A handle is the very `int` object that the call returned. In Horovod any equal number will do.
- `join` ignores `device`, and `allgather_object` also takes a `process_set`.
- A grouped call has one name. Horovod gives each tensor its own, ending in `_1of3` and so on.
- The timeline shows all ranks, has other phases and no cycles, and is written once a second.
- `ObjectState` copies its values, where Horovod saves references.
- In an elastic job the sync is never skipped, and `local_rank()` stays the same for as long as the
  process lives.
"""

from horovod import _startup
from horovod.runner import run

__all__ = ["__version__", "run"]

__version__ = "0.28.1"
"""The release of Horovod whose interface this has, since scripts compare it."""

_startup.warn_of_horovod()
_startup.export_place()
