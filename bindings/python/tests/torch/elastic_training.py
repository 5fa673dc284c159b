"""An elastic training whose first rank 0 is killed in the middle of a backward pass."""

import os
import signal

import torch
from torch import nn

import halay.torch as hvd

STEPS, FATAL_STEP, BATCH = 8, 5, 6
IMAGES = torch.randn(STEPS * BATCH, 4, generator=torch.Generator().manual_seed(0)).double()


def make(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2)).double()
    return model, torch.optim.Adam(model.parameters(), lr=0.1)


@hvd.elastic.run
def train(state):
    for batch in torch.utils.data.DataLoader(IMAGES, BATCH // hvd.size(), sampler=state.sampler):
        state.optimizer.zero_grad()
        state.model(batch).square().mean().backward()
        state.optimizer.step()
        state.sampler.record_batch(state.step, len(batch))
        state.step += 1
        if state.step % 2 == 0:
            state.commit()


def die_at_fatal_step(_):
    if state.step == FATAL_STEP:
        os.kill(os.getpid(), signal.SIGKILL)


hvd.init()
model, optimizer = make(seed=hvd.rank())
optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
sampler = hvd.elastic.ElasticSampler(IMAGES, shuffle=False)
state = hvd.elastic.TorchState(model, optimizer, sampler=sampler, step=0)
state.register_reset_callbacks([lambda: print(f"back at step {state.step} on {hvd.size()} ranks")])
if os.environ["HALAY_WORKER"] == "0":
    model[0].weight.register_hook(die_at_fatal_step)
train(state)

expected, plain = make(seed=0)
for batch in IMAGES.split(BATCH):
    plain.zero_grad()
    expected(batch).square().mean().backward()
    plain.step()
torch.testing.assert_close(model.state_dict(), expected.state_dict())
print("matches one process")
