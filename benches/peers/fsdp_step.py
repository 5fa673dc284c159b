"""The median FSDP2 step of a transformer of 7.1 million parameters, on Gloo or on Halay.

    torchrun --nproc-per-node 2 fsdp_step.py gloo|halay

Across hosts, Gloo needs GLOO_SOCKET_IFNAME.
"""

import json
import statistics
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import halay.torch  # noqa: F401

WARM_UP_STEPS, TIMED_STEPS = 3, 9

torch.set_num_threads(1)
torch.manual_seed(0)
dist.init_process_group(sys.argv[1])
layers = [nn.TransformerEncoderLayer(384, 6, 1536, dropout=0, batch_first=True) for _ in range(4)]
model = nn.Sequential(*layers)
for part in [*layers, model]:
    fully_shard(part)

optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
torch.manual_seed(dist.get_rank())
tokens, times = torch.randn(1, 16, 384), []
for _ in range(WARM_UP_STEPS + TIMED_STEPS):
    began = time.perf_counter()
    optimizer.zero_grad()
    model(tokens).square().mean().backward()
    optimizer.step()
    times.append(time.perf_counter() - began)
if dist.get_rank() == 0:
    print(json.dumps({"time_us": statistics.median(times[WARM_UP_STEPS:]) * 1e6}))
dist.destroy_process_group()
