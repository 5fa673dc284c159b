"""What people run under torchrun. Each library must find one job of all the ranks by itself."""

import os
import sys

import torch
import torch.distributed as dist

import halay.torch  # noqa: F401


def report(library):
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total)
    print(f"{library}: {total.item()} over {dist.get_backend()}")


def plain():
    dist.init_process_group("gloo")
    report("plain")


def accelerate():
    from accelerate import Accelerator

    assert Accelerator(cpu=True).num_processes == int(os.environ["HALAY_SIZE"])
    report("accelerate")


def lightning():
    from lightning import LightningModule, Trainer
    from lightning.pytorch.strategies import DDPStrategy

    class Model(LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            report("lightning")
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    strategy = DDPStrategy(process_group_backend="halay")
    trainer = Trainer(accelerator="cpu", devices=2, strategy=strategy, max_steps=1, barebones=True)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(8, 4)))


if __name__ == "__main__":
    # Starting PyTorch takes seconds, so an elastic job's one worker tries every library.
    for name in sys.argv[1:]:
        try:
            globals()[name]()
        except ValueError as error:
            print(f"{name}: {error}")
        if dist.is_initialized():
            dist.destroy_process_group()
