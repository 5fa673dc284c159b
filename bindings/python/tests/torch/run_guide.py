"""Runs programs as one rank, each in a fork, since their imports take most of the time.

The arguments are pairs of a program and a free port.
"""

import os
import runpy
import sys
import traceback

import accelerate  # noqa: F401
import deepspeed  # noqa: F401
import lightning  # noqa: F401
from transformers import LlamaForCausalLM, Trainer  # noqa: F401


def run(program):
    runpy.run_path(program, run_name="__main__")
    backend = sys.modules.get("halay.torch.distributed")
    print("carried:", backend.counters()["bytes"] if backend else 0, flush=True)


for program, port in zip(sys.argv[1::2], sys.argv[2::2]):
    if not (child := os.fork()):
        os.environ["MASTER_PORT"] = port
        try:
            run(program)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        sys.exit()
    if os.waitpid(child, 0)[1]:
        sys.exit(f"{program} failed")
