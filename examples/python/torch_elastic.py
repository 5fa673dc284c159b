"""Trains on Fashion-MNIST, and goes on when any rank is killed.

halay run -np 3 --min-np 2 python torch_elastic.py --data data
"""

import torch
import torch_data
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import halay.torch as hvd

STEPS_PER_COMMIT = 20


def main() -> None:
    options = torch_data.parse_options(__doc__)
    hvd.init()
    device = torch_data.pick_device(hvd.local_rank())
    train, test = torch_data.load(options.data, "train"), torch_data.load(options.data, "t10k")
    sampler = hvd.elastic.ElasticSampler(train)

    model = torch_data.network().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())

    @hvd.elastic.run
    def run(state: hvd.elastic.TorchState) -> None:
        while sampler.epoch < options.epochs:
            batches = DataLoader(train, options.batch, sampler=sampler)
            for step, (images, labels) in enumerate(batches, start=1):
                optimizer.zero_grad()
                cross_entropy(model(images.to(device)), labels.to(device)).backward()
                optimizer.step()
                sampler.record_batch(step, options.batch)
                if step % STEPS_PER_COMMIT == 0:
                    state.commit()
            sampler.set_epoch(sampler.epoch + 1)
            state.commit()
            if hvd.rank() == 0:
                accuracy = torch_data.accuracy(model, test, device)
                print(f"epoch {sampler.epoch}: accuracy {accuracy:.1%} on {hvd.size()} ranks")

    run(hvd.elastic.TorchState(model, optimizer, sampler=sampler))


if __name__ == "__main__":
    main()
