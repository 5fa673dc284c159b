"""Trains on Fashion-MNIST with DistributedDataParallel over Halay, on GPUs if there are any.

torchrun --nproc-per-node 2 torch_ddp.py --data data, or halay run -np 2 python torch_ddp.py
"""

import os

import torch
import torch.distributed as dist
import torch_data
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import halay.torch  # noqa: F401  (it registers the back end)


def main() -> None:
    options = torch_data.parse_options(__doc__)
    dist.init_process_group("halay")
    device = torch_data.pick_device(int(os.environ["LOCAL_RANK"]))
    train, test = torch_data.load(options.data, "train"), torch_data.load(options.data, "t10k")
    sampler = DistributedSampler(train)

    network = torch_data.network().to(device)
    model = DistributedDataParallel(network)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

    for epoch in range(options.epochs):
        sampler.set_epoch(epoch)
        for images, labels in DataLoader(train, options.batch, sampler=sampler):
            optimizer.zero_grad()
            cross_entropy(model(images.to(device)), labels.to(device)).backward()
            optimizer.step()
        if dist.get_rank() == 0:
            print(f"epoch {epoch + 1}: accuracy {torch_data.accuracy(network, test, device):.1%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
