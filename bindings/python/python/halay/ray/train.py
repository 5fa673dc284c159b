"""Ray Train's PyTorch trainer on Halay's back end of `torch.distributed`.

```python
TorchTrainer(train, torch_config=halay.ray.train.HalayConfig(), scaling_config=...)
```
"""

from __future__ import annotations

import contextlib
import os
import secrets
from dataclasses import dataclass
from typing import Any

from ray.train.torch.config import TorchConfig, _TorchBackend

from halay import _placement
from halay.torch.distributed import register

__all__ = ["HalayConfig"]

# In a worker, it keeps the secret's file open.
_held = contextlib.ExitStack()


@dataclass
class HalayConfig(TorchConfig):
    """A `TorchConfig` that sends the workers a secret through Ray, so they need no key file."""

    backend: str = "halay"
    """The back end that the workers give to `init_process_group`."""

    @property
    def backend_cls(self) -> type:
        """The class with which Ray Train sets up the workers."""
        return _HalayBackend


class _HalayBackend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: HalayConfig) -> None:
        worker_group.execute(_prepare_worker, secrets.token_hex(32))
        super().on_start(worker_group, backend_config)


def _prepare_worker(secret: str) -> None:
    register()
    os.environ.pop("HALAY_SECRET", None)
    os.environ.update(_placement.secret_variables(secret, _held))
