"""The state of a training, and its handlers."""

from halay.torch.elastic.state import *  # noqa: F403
