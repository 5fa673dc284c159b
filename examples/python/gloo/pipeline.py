"""Pipelining: each rank has one stage, and micro-batches pass through them."""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

dist.init_process_group("gloo")
rank, stages = dist.get_rank(), dist.get_world_size()
torch.manual_seed(rank)
model = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
stage = PipelineStage(model, rank, stages, torch.device("cpu"))
schedule = Schedule1F1B(stage, n_microbatches=4, loss_fn=nn.functional.mse_loss)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

losses = []
for _ in range(4):
    optimizer.zero_grad()
    inputs = [torch.randn(8, 8)] if stage.is_first else []
    parts: list[Tensor] = []
    schedule.step(*inputs, target=torch.randn(8, 8) if stage.is_last else None, losses=parts)
    optimizer.step()
    losses.append(sum(part.item() for part in parts))

if stage.is_last:
    print("losses:", losses)
dist.destroy_process_group()
