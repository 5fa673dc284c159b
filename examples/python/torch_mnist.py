"""Trains on Fashion-MNIST with Horovod's interface, on GPUs if there are any.

halay run -np 2 python torch_mnist.py --data data
"""

import torch
import torch_data
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler

import halay.torch as hvd


def main() -> None:
    options = torch_data.parse_options(__doc__)
    hvd.init()
    device = torch_data.pick_device(hvd.local_rank())
    train, test = torch_data.load(options.data, "train"), torch_data.load(options.data, "t10k")
    sampler = DistributedSampler(train, num_replicas=hvd.size(), rank=hvd.rank())

    model = torch_data.network().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)

    for epoch in range(options.epochs):
        sampler.set_epoch(epoch)
        for images, labels in DataLoader(train, options.batch, sampler=sampler):
            optimizer.zero_grad()
            cross_entropy(model(images.to(device)), labels.to(device)).backward()
            optimizer.step()
        if hvd.rank() == 0:
            print(f"epoch {epoch + 1}: accuracy {torch_data.accuracy(model, test, device):.1%}")

    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    if not torch.equal(weights, hvd.broadcast(weights, root_rank=0)):
        raise SystemExit(f"rank {hvd.rank()} has other weights than rank 0")


if __name__ == "__main__":
    main()
