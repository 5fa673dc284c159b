"""Training in PyTorch that goes on when ranks are lost, and takes in new ones."""

from halay.elastic import ObjectState, State, run
from halay.torch.elastic.sampler import ElasticSampler
from halay.torch.elastic.state import TorchState

__all__ = ["ElasticSampler", "ObjectState", "State", "TorchState", "run"]
