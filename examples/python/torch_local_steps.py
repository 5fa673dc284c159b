"""Trains over a slow link, as DiLoCo does: many local steps, and then one small exchange.

halay run -H host1,host2 python torch_local_steps.py --data data

Each rank takes its own steps. Every so often the ranks average how far they have moved, in 4 bits,
and an outer optimizer moves the shared weights by that. The next local steps overlap the exchange.
"""

import torch
import torch_data
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.utils.data import DataLoader, DistributedSampler

import halay.torch as hvd

LOCAL_STEPS = 8


class OuterStep:
    def __init__(self, model: torch.nn.Module) -> None:
        self.weights = list(model.parameters())
        self.shared = parameters_to_vector(self.weights).detach()
        self.started_at = self.shared.clone()
        # Much momentum is unstable here, since each outer step comes a round late.
        self.optimizer = torch.optim.SGD([self.shared], lr=0.7, momentum=0.3, nesterov=True)
        self.exchange: int | None = None

    def take(self) -> None:
        """Applies the last round's exchange, and starts this round's."""
        change = self.started_at - parameters_to_vector(self.weights).detach()
        self.apply_exchange()
        # One name for all rounds, so that what quantisation drops is sent in the next.
        self.exchange = hvd.allreduce_async(change, name="change", compression=hvd.Compression.int4)
        # Until the average has come, this rank's own change stands in for it.
        self.go_on_from(self.shared - change)

    def finish(self) -> None:
        """Leaves the shared weights in the model."""
        self.take()
        self.apply_exchange()
        self.go_on_from(self.shared)

    def apply_exchange(self) -> None:
        if self.exchange is not None:
            self.shared.grad, self.exchange = hvd.synchronize(self.exchange), None
            self.optimizer.step()

    def go_on_from(self, weights: Tensor) -> None:
        self.started_at = weights.clone()
        vector_to_parameters(weights.clone(), self.weights)


def main() -> None:
    options = torch_data.parse_options(__doc__)
    hvd.init()
    device = torch_data.pick_device(hvd.local_rank())
    train, test = torch_data.load(options.data, "train"), torch_data.load(options.data, "t10k")
    sampler = DistributedSampler(train, hvd.size(), hvd.rank())

    model = torch_data.network().to(device)
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    inner, outer = torch.optim.AdamW(model.parameters()), OuterStep(model)

    for epoch in range(options.epochs):
        sampler.set_epoch(epoch)
        for step, (images, labels) in enumerate(DataLoader(train, options.batch, sampler=sampler)):
            inner.zero_grad()
            cross_entropy(model(images.to(device)), labels.to(device)).backward()
            inner.step()
            if (step + 1) % LOCAL_STEPS == 0:
                outer.take()
        outer.finish()
        if hvd.rank() == 0:
            print(f"epoch {epoch + 1}: accuracy {torch_data.accuracy(model, test, device):.1%}")


if __name__ == "__main__":
    main()
