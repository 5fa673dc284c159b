"""DeepSpeed's ZeRO stage 3, which shards the weights, the gradients and the optimizer."""

import deepspeed
import torch
import torch.distributed as dist
from torch import nn

# DeepSpeed would first compile an allreduce of its own, which only inference uses.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.init_distributed("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))
engine, *_ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.AdamW(model.parameters(), lr=0.01),
    config={
        "train_micro_batch_size_per_gpu": 4,
        "zero_optimization": {
            "stage": 3,
            "reduce_bucket_size": 1000,
            "stage3_param_persistence_threshold": 0,
        },
    },
)

torch.manual_seed(1 + dist.get_rank())
losses = []
for _ in range(4):
    loss = nn.functional.mse_loss(engine(torch.randn(4, 8)), torch.randn(4, 1))
    engine.backward(loss)
    engine.step()
    losses.append(loss.item())

if dist.get_rank() == 0:
    print("losses:", losses)
dist.destroy_process_group()
