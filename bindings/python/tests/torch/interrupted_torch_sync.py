"""The only worker with the newest commit dies after it has sent the model, and before the step."""

import os
import signal

import torch

import halay.torch as hvd
from halay.torch.elastic.state import StateHandler, get_handler_registry, set_handler_registry

WORKER = int(os.environ["HALAY_WORKER"])


class TensorHandler(StateHandler):
    """Saves within its sync, as Horovod's handlers may."""

    def save(self):
        self.saved = self.value.clone()

    def restore(self):
        self.value.copy_(self.saved)

    def sync(self):
        hvd.broadcast_(self.value, 0)
        self.save()
        if WORKER == 0 and hvd.size() == 2:
            hvd.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        elif hvd.size() == 2:
            hvd.barrier()


@hvd.elastic.run
def train(state):
    pair = hvd.add_process_set([1, 2]) if hvd.size() == 3 else None
    while state.step < 6:
        optimizer.zero_grad()
        (-model.weight).sum().backward()
        optimizer.step()
        total.add_(1)
        state.step += 1
        is_fatal = pair is not None and state.step == 3
        # Worker 1 is still waiting for worker 2 when that dies, and worker 0 has committed.
        if is_fatal and WORKER == 0:
            state.check_host_updates = lambda: (hvd.barrier(), hvd.barrier())
        elif is_fatal and WORKER == 1:
            hvd.barrier()
            hvd.allreduce(torch.ones(1), name="metric", process_set=pair)
        elif is_fatal:
            hvd.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        state.commit()


hvd.init()
set_handler_registry([(torch.Tensor, TensorHandler), *get_handler_registry()])
model, total = torch.nn.Linear(1, 1, bias=False), torch.zeros(1)
torch.nn.init.zeros_(model.weight)
optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=1))
state = hvd.elastic.TorchState(model, optimizer, total=total, step=0)
train(state)
print(f"step {state.step}, weight {model.weight.item():.3f}, total {total.item():.0f}")
