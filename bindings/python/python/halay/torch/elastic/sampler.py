"""Dividing an epoch among a number of ranks that can change."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator, Mapping, Sized

from torch.utils.data import Sampler

from halay._basics import rank, size

__all__ = ["ElasticSampler"]


class ElasticSampler(Sampler[int]):
    """A sampler that gives each rank an equal share of what is left of the epoch.

    If the examples do not divide evenly, the first ones are repeated. Put the sampler in a
    `TorchState`. Call `record_batch` after each step, and `set_epoch` after each epoch.
    """

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset, self.shuffle, self.seed = dataset, shuffle, seed
        self.set_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        """Begins an epoch, whose number and `seed` decide the order of the examples."""
        self.load_state_dict({"epoch": epoch, "processed_num": 0})

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Notes that every rank has used `batch_size` more examples."""
        self.processed_num += batch_size * self.num_replicas

    def state_dict(self) -> dict[str, int]:
        """Returns the epoch, and how many of its examples all ranks together have used."""
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        """Resumes from what `state_dict` returned."""
        self.epoch: int = state_dict["epoch"]
        self.processed_num: int = state_dict["processed_num"]
        self.reset()

    def reset(self) -> None:
        """Divides the rest of the epoch among the current ranks."""
        self.rank, self.num_replicas = rank(), size()
        order = list(range(len(self.dataset)))
        if self.shuffle:
            random.Random(self.seed + self.epoch).shuffle(order)
        self.remaining_indices = order[self.processed_num :]
        self.num_samples = -(-len(self.remaining_indices) // self.num_replicas)
        self.total_size = self.num_samples * self.num_replicas

    def __iter__(self) -> Iterator[int]:
        padded = itertools.cycle(self.remaining_indices)
        return itertools.islice(padded, self.rank, self.total_size, self.num_replicas)

    def __len__(self) -> int:
        return self.num_samples
