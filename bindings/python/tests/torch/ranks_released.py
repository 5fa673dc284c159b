"""Frozen: the names and signatures of release 0.1.0, which users' programs rely on."""

import released_api


def test_names_and_signatures():
    modules = ["torch", "torch.distributed", "torch.elastic", "torch.elastic.state"]
    released_api.check(*(f"halay.{module}" for module in modules))
