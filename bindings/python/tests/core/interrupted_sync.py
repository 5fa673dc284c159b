"""An elastic job in which the only worker with the newest commit dies while it sends it.

Every step adds 1 to `weight` and to `step`. The argument names the class of the state.
"""

import os
import signal
import sys

import numpy as np

import halay.numpy as hvd

WORKER = int(os.environ["HALAY_WORKER"])


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def send_step(step):
    if WORKER == 0 and hvd.size() == 2:
        die()
    return hvd.broadcast_object(step)


class SavesInSync(hvd.elastic.State):
    def __init__(self):
        super().__init__()
        self.weight, self.step, self.resets = 0, 0, 0

    def save(self):
        self.saved = self.weight, self.step, self.resets

    def restore(self):
        self.weight, self.step, self.resets = self.saved

    def sync(self):
        self.weight = hvd.broadcast_object(self.weight)
        self.save()
        self.step, self.resets = send_step((self.step, self.resets))

    def reset(self):
        self.resets += 1


class WritesIntoItsCopy(SavesInSync):
    def save(self):
        vars(self).setdefault("saved", [])[:] = self.weight, self.step, self.resets


def train(state):
    pair = hvd.add_process_set([1, 2]) if hvd.size() == 3 else None
    while state.step < 6:
        state.weight += int(hvd.allreduce(np.ones(1), name="gradient")[0])
        state.step += 1
        is_fatal = pair is not None and state.step == 3
        # Worker 1 is still waiting for worker 2 when that dies, and worker 0 has committed.
        if is_fatal and WORKER == 0:
            state.check_host_updates = lambda: (hvd.barrier(), hvd.barrier())
        elif is_fatal and WORKER == 1:
            hvd.barrier()
            hvd.allreduce(np.ones(1), name="metric", process_set=pair)
        elif is_fatal:
            hvd.barrier()
            die()
        state.commit()


if __name__ == "__main__":
    hvd.init()
    kept = globals()[sys.argv[1]]()
    hvd.elastic.run(train)(kept)
    print(f"step {kept.step}, weight {kept.weight}, resets {kept.resets}")
