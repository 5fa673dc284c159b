"""Giving every rank one rank's model and optimizer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Callable

import torch
from torch import Tensor
from torch.optim import Optimizer

from halay._basics import rank
from halay._objects import broadcast_object
from halay._process_sets import ProcessSet, channel_of, global_process_set
from halay.exceptions import HalayError
from halay.torch._names import wire_names
from halay.torch._optimizer import Distributed
from halay.torch._overlaps import overlapping
from halay.torch._tensors import TENSORS, wait_for_all


def broadcast_parameters(
    params: Mapping[str, Tensor] | list[Tensor] | list[tuple[str, Tensor]],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Overwrites `params`, such as `model.state_dict()`, with those of `root_rank`.

    Tied weights and views of one buffer are allowed.
    """
    pairs: list[Any]
    if isinstance(params, Mapping):
        pairs = [(name, params[name]) for name in sorted(params)]
    elif isinstance(params, list):
        pairs = [item if isinstance(item, tuple) else (None, item) for item in params]
    else:
        raise ValueError(
            f"params is a {type(params).__name__}; give a list, or a dict like model.state_dict()"
        )
    for name, tensor in pairs:
        if not isinstance(tensor, Tensor):
            raise ValueError(
                f"params holds a {type(tensor).__name__} under {name!r}; send that with "
                "broadcast_object"
            )
    # Tied weights, and views of one buffer, travel as copies. Ranks need not tie the same ones.
    tied = overlapping(enumerate(tensor for _, tensor in pairs))
    copies = {index: pairs[index][1].detach().clone() for index in sorted(tied)}
    flights = []
    try:
        for index, (name, tensor) in enumerate(pairs):
            sent = copies.get(index, tensor)
            flights.append(TENSORS.broadcast(sent, root_rank, name, process_set, in_place=True))
    except HalayError:
        # An elastic job is about to restore these tensors, so nothing may still write to them.
        wait_for_all(operation.wait for operation in flights)
        raise
    wait_for_all(operation.wait for operation in flights)
    for index, copy in copies.items():
        TENSORS.assign(pairs[index][1], copy)


def broadcast_optimizer_state(
    optimizer: Optimizer,
    root_rank: int,
    model: torch.nn.Module | None = None,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Gives `optimizer` the state and options that it has on `root_rank`. It takes no step.

    Parameters are matched by name in a `DistributedOptimizer`, and by position in any other. If
    there is no state yet, dense parameters that have no gradient get one of zeros, as with Horovod.
    Give `model` so that sparse parameters can be told apart. LBFGS is refused.
    """
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError(
            "LBFGS's state cannot be broadcast; use broadcast_object on its state_dict"
        )
    channel = channel_of(process_set)
    is_root = channel.root(root_rank) == channel.group.rank
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    tensors: list[Tensor] = []

    def outline(tensor: Tensor) -> Any:
        if tensor.layout is not torch.strided:
            return tensor.cpu()
        tensors.append(tensor)
        return _Outline(tuple(tensor.shape), tensor.dtype, tensor.is_cuda)

    def allocate(outline: _Outline) -> Tensor:
        gpu = next((p.device for p in parameters if p.is_cuda), "cpu") if outline.is_cuda else "cpu"
        tensors.append(torch.empty(outline.shape, dtype=outline.dtype, device=gpu))
        return tensors[-1]

    state: Any = _replace(optimizer.state_dict(), Tensor, outline) if is_root else None
    names = _names_by_group(optimizer)
    state, roots_names = broadcast_object((state, names), root_rank, "optimizer.state", process_set)
    if not is_root:
        state = _replace(state, _Outline, allocate)
    named = [(f"optimizer.state.{index}", tensor) for index, tensor in enumerate(tensors)]
    broadcast_parameters(named, root_rank, process_set)
    _share_names(optimizer, root_rank, process_set)
    if not is_root:
        if names is not None and roots_names is not None:
            _reorder(state, roots_names, names)
        optimizer.load_state_dict(state)
    if not state["state"] and not isinstance(optimizer, torch.optim.SparseAdam):
        _fill_gradients(parameters, model)


@dataclass
class _Outline:
    """Stands for a tensor in a pickle, while its elements travel with no copy."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    is_cuda: bool


def _replace(tree: Any, kind: type, replacement: Callable[[Any], Any]) -> Any:
    if isinstance(tree, kind):
        return replacement(tree)
    if type(tree) is dict:
        return {key: _replace(value, kind, replacement) for key, value in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(_replace(item, kind, replacement) for item in tree)
    return tree


def _names_by_group(optimizer: Optimizer) -> list[list[str]] | None:
    if not isinstance(optimizer, Distributed):
        return None
    optimizer._parameters()
    return [[optimizer._parameter_names[p] for p in g["params"]] for g in optimizer.param_groups]


def _reorder(state: Any, roots_names: list[list[str]], names: list[list[str]]) -> None:
    """A state dict matches parameters by position, and this rank may list them in another order."""
    if list(map(sorted, roots_names)) != list(map(sorted, names)):
        raise ValueError(
            f"the optimizer's param_groups hold other parameters on rank {rank()} than on the "
            "root; put the same names in the same groups on all ranks"
        )
    for group, theirs, ours in zip(state["param_groups"], roots_names, names):
        places = {name: place for place, name in enumerate(theirs)}
        for key in group.keys() & {"params", "param_names"}:
            group[key] = [group[key][places[name]] for name in ours]


def _share_names(optimizer: Optimizer, root_rank: int, process_set: ProcessSet) -> None:
    """Ranks with different pasts, such as elastic newcomers, may number like names differently."""
    known, parameters = wire_names(process_set), {}
    if isinstance(optimizer, Distributed) and optimizer._options.process_set is process_set:
        optimizer._discard_gradients()
        parameters = {optimizer._parameter_names[p]: p for p in optimizer._parameters()}
    names = {name: known.of[parameter] for name, parameter in parameters.items()}
    mine = names, set(known.of.values()), known.uses
    roots, in_use, uses = broadcast_object(mine, root_rank, "optimizer.names", process_set)
    known.adopt({p: roots[name] for name, p in parameters.items() if name in roots}, in_use, uses)


def _fill_gradients(parameters: list[Tensor], model: torch.nn.Module | None) -> None:
    layers = [] if model is None else model.modules()
    sparse = {p for layer in layers if getattr(layer, "sparse", False) for p in layer.parameters()}
    for parameter in parameters:
        if parameter.requires_grad and parameter.grad is None and parameter not in sparse:
            parameter.grad = torch.zeros_like(parameter)
