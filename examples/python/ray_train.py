"""Trains on Fashion-MNIST with Ray Train's PyTorch trainer, on two workers that use Halay.

python ray_train.py --data /path/on/every/node, on a node of a Ray cluster
"""

import tempfile
from argparse import Namespace

import ray
import ray.train.torch
import torch
import torch.distributed as dist
import torch_data
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from halay.ray.train import HalayConfig


def train(config: dict[str, Namespace]) -> None:
    options = config["options"]
    data, test = torch_data.load(options.data, "train"), torch_data.load(options.data, "t10k")
    batches = ray.train.torch.prepare_data_loader(DataLoader(data, options.batch))
    network = torch_data.network()
    model = ray.train.torch.prepare_model(network)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

    for _ in range(options.epochs):
        for images, labels in batches:
            optimizer.zero_grad()
            cross_entropy(model(images), labels).backward()
            optimizer.step()
    if dist.get_rank() == 0:
        accuracy = torch_data.accuracy(network, test, ray.train.torch.get_device())
        print(f"accuracy {accuracy:.1%} on {dist.get_world_size()} ranks of {dist.get_backend()}")


def main() -> None:
    options = torch_data.parse_options(__doc__)
    # The workers need torch_data.py too.
    ray.cloudpickle.register_pickle_by_value(torch_data)
    with tempfile.TemporaryDirectory() as storage:
        trainer = ray.train.torch.TorchTrainer(
            train,
            train_loop_config={"options": options},
            torch_config=HalayConfig(),
            scaling_config=ray.train.ScalingConfig(num_workers=2, placement_strategy="SPREAD"),
            run_config=ray.train.RunConfig(storage_path=storage),
        )
        trainer.fit()


if __name__ == "__main__":
    main()
