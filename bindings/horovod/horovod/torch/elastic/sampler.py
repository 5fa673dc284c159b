"""Dealing out an epoch among a number of ranks that can change."""

from halay.torch.elastic.sampler import ElasticSampler

__all__ = ["ElasticSampler"]
