"""Fast collective communication for data-parallel training.

Import the module of your framework: `halay.torch`, `halay.tensorflow`, `halay.keras`, `halay.jax`
or `halay.numpy`. Each has Horovod's interface. The rules below hold for the calls of all of them,
except where a module gives its own.

## Tensors

Elements are bools, integers of 8 to 64 bits, float16, float32, float64, and bfloat16 where the
framework has it. A dense, row-major tensor is used with no copy; any other is copied there and
back. A row is a slice along a tensor's first dimension. The numerical rules and the limits on sizes
are those of the Rust library, in `docs/library.md`.

## How ranks match calls

Calls with the same `name` match, in any order and from any thread.

Calls with no name match by their order: in each process set, a rank's first such call matches every
other rank's first, and so on. They miss the negotiation cache, so name the calls that a loop makes.
Where equal numbers could stand for different calls, the job fails with a mismatch:

- A call whose arguments are refused takes no number. The next call goes ahead if all ranks had the
  same calls refused. It also goes ahead if all ranks make it from the same lines of the program,
  and the refused call came from other lines.
- Ranks must make each call in the same thread: the main thread, a thread of the same name, or one
  that runs the same function and was created in the same order. Threads that make calls at the same
  time need names, or a process set each.

## Tensors in flight

From an `_async` call until `synchronize` returns, or `poll` returns True, Halay is reading the
call's inputs, and results in place are incomplete. During that time:

- A later call raises ValueError if it uses memory that this call writes, or writes memory that this
  call reads. So does a call in place that lists one tensor twice, as with tied weights.
- If the tensor is given other storage, by `x.data = ...`, `set_` or `Module.to`, the call keeps the
  old storage and writes its result there.
- Whatever would free the memory raises an error: PyTorch's `resize_` and `share_memory_`, and
  NumPy's `resize`.

If you drop a handle, its call goes on, and frees its tensors when it ends.

## Errors, signals and forks

Arguments that this rank refuses raise ValueError. Any other failure raises `HalayError`.

- An exception that nothing catches fails the job at once, however long the process takes to exit.
  The other ranks' errors quote it, and `halay run` repeats its traceback last.
- A wait releases the GIL, and lets signal handlers run within 0.2 s. Ctrl-C ends the wait, but the
  call itself goes on.
- In a forked child, such as a data loader's worker, `rank` and `size` work, and collectives are
  refused.
"""

from halay._launch import run
from halay._native import __version__
from halay.exceptions import HalayError

__all__ = ["HalayError", "__version__", "run"]
