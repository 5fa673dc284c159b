"""The wrapper that makes any optimizer data-parallel."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, Callable

import torch
from torch import Tensor
from torch.optim import Optimizer

from halay import _job
from halay._basics import Adasum, Average
from halay._compression import Compressor, NoneCompressor
from halay._process_sets import ProcessSet, global_process_set
from halay.torch._adasum import are_finite, combine_steps, share_overflow
from halay.torch._gradients import Options
from halay.torch._hooks import Groups, Hooks
from halay.torch._names import given_names, wire_names
from halay.torch._tensors import TENSORS


def DistributedOptimizer(
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Compressor = NoneCompressor,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Groups = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns an optimizer like `optimizer`, whose `step` uses the gradients of all ranks.

    A gradient starts on its way as soon as the backward pass has made it for the
    `backward_passes_per_step`th time; those passes are summed. That `backward()` returns with the
    gradients reduced. `groups` is a number of calls to make, or lists of parameters that travel
    together. An Average is scaled by 1 / `gradient_predivide_factor` before the sum, and back after
    it. With `op=Adasum`, each rank takes a step of its own, and the steps are combined.
    """
    if isinstance(optimizer, Distributed):
        raise ValueError("the optimizer is distributed already; wrap it only once")
    if gradient_predivide_factor != 1.0 and (op != Average or not gradient_predivide_factor):
        raise ValueError("gradient_predivide_factor needs op=Average, and must not be 0")
    if num_groups:
        warnings.warn("num_groups is deprecated; give groups", DeprecationWarning, stacklevel=2)
        groups = num_groups if groups is None else groups
    _check_groups(groups)
    _check_passes(backward_passes_per_step)
    scales = (1 / gradient_predivide_factor, gradient_predivide_factor)
    options = Options(
        compression, backward_passes_per_step, op, scales, sparse_as_dense, process_set
    )
    wrapped: Distributed = object.__new__(
        type(type(optimizer).__name__, (Distributed, type(optimizer)), {})
    )
    wrapped.__dict__.update(vars(optimizer))
    # A scheduler leaves a `step` on the instance, which would bypass ours.
    wrapped.__dict__.pop("step", None)
    wrapped._distribute(named_parameters, groups, options)
    return wrapped


class Distributed(Optimizer):
    """Goes before the class of the wrapped optimizer."""

    param_groups: list[dict[str, Any]]

    def _distribute(self, named_parameters: Any, groups: Groups, options: Options) -> None:
        job, process_set = _job.current(), options.process_set
        if process_set.included() is None:
            raise ValueError(f"{process_set} is not registered; give it to init or add_process_set")
        self._options, self._wire_names = options, wire_names(process_set)
        self._parameter_names: dict[Tensor, str] = {}
        if named_parameters is not None:
            parameters = [p for group in self.param_groups for p in group["params"]]
            self._parameter_names = given_names(named_parameters, parameters)
        self._is_synchronized = self._is_ready_for_scaler = self._is_skipping = False
        self._was_final = True
        parameters = self._parameters()
        has_company = process_set.included() and (process_set.size() != 1 or job.is_elastic)
        self._combines_steps = has_company and options.op == Adasum
        self._hooks = None
        if has_company and options.op != Adasum:
            self._hooks = Hooks(parameters, groups, options)

    @property
    def backward_passes_per_step(self) -> int:
        return self._options.passes_per_step

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Changes how many backward passes make a step. Call it between steps."""
        _check_passes(passes)
        self._options.passes_per_step = passes

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if self._hooks is not None:
            self._hooks.watch(self._parameters())

    def synchronize(self) -> None:
        """Reduces what the backward passes have not, so each `grad` is the same on all ranks."""
        self._synchronize()
        if self._hooks is not None:
            self._hooks.expect_passes()

    def _synchronize(self) -> None:
        if self._hooks is not None:
            self._hooks.watch(self._parameters())
            self._was_final = self._hooks.synchronize()
        self._is_synchronized = not self._combines_steps

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Within it, `step` takes the gradients as they are. Call `synchronize` first."""
        if self._combines_steps:
            raise AssertionError("Adasum combines steps, so there is no synchronize() to skip")
        self._is_skipping = True
        try:
            yield
        finally:
            self._is_skipping = False

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        """Synchronizes, after `closure` if there is one, and takes the wrapped optimizer's step."""
        arguments = [] if closure is None else [closure]
        if self._combines_steps:
            if self._is_ready_for_scaler:
                self._is_ready_for_scaler = False
                self._check_scaler("with Adasum, leave that call to scaler.step()")
            step = functools.partial(super().step, *arguments, **kwargs)
            return combine_steps(self._parameters(), step, self._options)
        if self._is_skipping:
            pass
        elif closure is not None:
            arguments = [functools.partial(self._evaluate, closure)]
        elif not self._is_ready_for_scaler or self._has_gradients():
            self._synchronize_for_step()
        elif not self._was_final:
            self._check_scaler("call optimizer.synchronize() before it")
        try:
            return super().step(*arguments, **kwargs)
        finally:
            if self._hooks is not None:
                self._hooks.release(has_stepped=True)
            self._is_synchronized = self._is_ready_for_scaler = False

    # The wrapped `step` runs the hooks of `register_step_pre_hook`. PyTorch would add them here.
    step.hooked = True  # type: ignore[attr-defined]

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        if self._has_gradients():
            raise AssertionError(
                "zero_grad() was called between backward() and step(), when other ranks may have "
                "gradients yet to send; to drop them, call optimizer.synchronize() first"
            )
        if self._hooks is not None:
            self._hooks.release(has_stepped=False)
        self._is_synchronized = self._is_ready_for_scaler = False
        super().zero_grad(*args, **kwargs)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._discard_gradients()
        # A scheduler that was made before the wrapping holds these very dictionaries.
        groups = self.param_groups
        super().load_state_dict(state_dict)
        for group, loaded in zip(groups, [dict(group) for group in self.param_groups]):
            group.clear()
            group.update(loaded)
        self.param_groups = groups

    def __dir__(self) -> list[str]:
        # A debugger reads every attribute that is listed, and this one makes a collective call.
        return [name for name in super().__dir__() if name != "_step_supports_amp_scaling"]

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """`GradScaler.step` reads this just before it unscales, and decides whether to skip.

        Only on reduced gradients do all ranks decide alike. The backward pass leaves them unreduced
        under Adasum and before an early step, and the scaler offers no other hook.
        """
        if self._combines_steps:
            self._is_ready_for_scaler = share_overflow(self._parameters(), self._options)
        elif not self._is_skipping:
            self._synchronize_for_step()
            self._is_synchronized, self._is_ready_for_scaler = False, True
        name = "_step_supports_amp_scaling"
        return bool(vars(self).get(name, getattr(super(), name, False)))

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, value: bool) -> None:
        self.__dict__["_step_supports_amp_scaling"] = value

    def _check_scaler(self, fix: str) -> None:
        """A scaler that unscaled this rank's own gradients knows nothing of another's overflow."""
        if not getattr(self, "found_inf", False) and not are_finite(self._parameters()):
            raise AssertionError(
                "another rank's gradients overflowed, and scaler.unscale_() ran before they had "
                f"arrived; {fix}"
            )

    def _synchronize_for_step(self) -> None:
        if self._is_synchronized and not self._has_gradients():
            warnings.warn(
                "optimizer.step() called without optimizer.skip_synchronize() after "
                "optimizer.synchronize(), so the gradients are averaged a second time",
                stacklevel=3,
            )
        self._synchronize()

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        loss = closure()
        self._synchronize()
        if self._hooks is None or not isinstance(self, torch.optim.LBFGS):
            return loss
        # Its search depends on the loss, and must take the same turns on every rank.
        losses, options = [torch.as_tensor(loss).detach()], self._options
        return TENSORS.allreduce(
            losses, "optimizer.loss", options.op, (1.0, 1.0), options.process_set, in_place=False
        ).wait()[0]

    def _has_gradients(self) -> bool:
        return self._hooks is not None and self._hooks.has_gradients()

    def _discard_gradients(self) -> None:
        if self._hooks is not None:
            self._hooks.discard()
        self._is_synchronized = self._is_ready_for_scaler = False

    def _parameters(self) -> list[Tensor]:
        """All of them, each with a name, including those of groups that were added later."""
        parameters, names = [], self._parameter_names
        for number, group in enumerate(self.param_groups):
            for index, parameter in enumerate(group["params"]):
                name = names.get(parameter) or names.setdefault(parameter, f"{number}.{index}")
                self._wire_names.give(parameter, name)
                parameters.append(parameter)
        return parameters


def _check_passes(passes: int) -> None:
    if passes < 1 or passes != int(passes):
        raise ValueError(f"backward_passes_per_step is {passes}; give a whole number above 0")


def _check_groups(groups: Groups) -> None:
    if groups is None or (isinstance(groups, int) and groups >= 0):
        return
    sequence = (list, tuple)
    if not isinstance(groups, sequence) or not all(isinstance(g, sequence) for g in groups):
        raise ValueError("groups must be a count, or a list of lists of parameters")
    members = [member for group in groups for member in group]
    if not all(isinstance(member, Tensor) for member in members):
        raise ValueError("the lists in groups must hold parameters")
    if len(set(members)) < len(members):
        raise ValueError("a parameter is in groups more than once")
