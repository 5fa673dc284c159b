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

    The result keeps the state and the class of `optimizer`, and adds the methods of `Distributed`.

    - `named_parameters` gives the names by which ranks match gradients, and which errors and the
      timeline show. Without it, parameters are matched by position.
    - `compression` is a member of `Compression`, or an object with `compress` and `decompress`.
    - `backward_passes_per_step` is how many passes are summed before a gradient is sent. A step may
      come earlier.
    - `op` is `Average` or `Sum`. With `Adasum`, each rank takes its own step, and the steps are
      combined.
    - `gradient_predivide_factor` divides the gradients before an average's sum, and multiplies the
      result.
    - `groups` is a number of calls to make in each step, or lists of parameters that travel
      together. `num_groups` is deprecated.
    - `sparse_as_dense` reduces sparse gradients as dense ones. Otherwise their entries are
      gathered.
    - `process_set` holds the ranks that share gradients. Other ranks step on their own.

    **Reading and changing gradients.** Each gradient is sent as soon as the backward pass has made
    it, and its `grad` is None while it travels. `backward()` returns once all have arrived.
    `step()` takes them as you leave them, so make the same change on every rank: added noise needs
    the same seed on all, and clipping must leave out parameters that no distributed optimizer
    holds. To change a rank's own gradient before it is sent, use `parameter.register_hook`.

    **Ranks that run different passes.** Ranks may use different parameters in a pass, take their
    passes in different orders, or run different numbers of them. The step uses the combination of
    all.

    - `backward()` waits until each other rank has finished a pass too, or has called `step()`,
      `synchronize()` or `hvd.join()`. A rank that skips a pass must reach one of those calls before
      any other collective. With optimizers in several process sets, it calls the optimizer of the
      largest set first.
    - On a rank that ran fewer passes, `step()` fetches the gradients as the other ranks have
      changed them, which takes a second reduction.
    - A parameter that a rank did not use counts as zeros. If no rank used it, `step()` gives it a
      gradient of zeros, so momentum and weight decay still apply.
    - Ranks that run out of batches call `hvd.join()`. Sparse gradients cannot be joined.

    **Several optimizers.**

    - Their parameters may have the same names; the second optimizer's then show as `0.weight (2)`.
      Ranks must wrap such models in the same order, and step them in the same order.
    - If a parameter is in two optimizers, the later one's options count. Both may step with the
      same gradient.
    - If a loss passes through another optimizer's model, as in a GAN, call that optimizer's
      `synchronize()` before its `zero_grad()`, or freeze its model meanwhile.
    - Only one thread at a time may be in `backward()` or `step()` with the optimizers of one
      process set.

    **Other features of PyTorch.**

    - Under `GradScaler.step`, all ranks skip the same steps. If `unscale_` ran before the gradients
      were reduced, as in an early step or under Adasum, an overflow on another rank raises
      AssertionError.
    - Assign gradients that no pass made, such as those of `torch.autograd.grad`, to `grad`, and
      `step()` reduces them.
    - Freezing, unfreezing and `add_param_group` take effect at the next pass. Do them alike on all
      ranks.
    - Both kinds of activation checkpointing work. With `use_reentrant=True`, each segment that uses
      a parameter counts as a pass for that parameter.
    - Make a learning-rate scheduler after the wrapping. One that was made before works too, but
      PyTorch warns about the order of steps.

    **Errors.** An extra backward pass, or `zero_grad()` before the step, raises AssertionError.
    Ranks get an error if their optimizers differ in names, groups or order, or if they hold the
    same weights under each other's names, as when they list unnamed parameters in different orders.
    After an exception in `backward()`, call `synchronize()` on all ranks before going on; under
    `hvd.elastic.run` that is not needed. With PyTorch 2.1 on a GPU, a failed reduction is raised by
    `step()`.

    **Memory.** Gradients are reduced in place, so they can be slices of one `hvd.alloc` if
    `zero_grad(set_to_none=False)` keeps them. Halay first copies gradients that share memory, as
    autograd's do after `x + weight.view(x.shape)`. Old CPU builds of PyTorch, such as 2.1, cannot
    tell which do, so there Halay copies each gradient that the pass has newly allocated.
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
    """The methods that `DistributedOptimizer` adds to the class of the wrapped optimizer."""

    param_groups: list[dict[str, Any]]
    """The wrapped optimizer's parameter groups."""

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
        """How many backward passes are summed before a gradient is sent."""
        return self._options.passes_per_step

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Changes how many backward passes make a step. Call it between steps."""
        _check_passes(passes)
        self._options.passes_per_step = passes

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds parameters, whose gradients are reduced from the next backward pass on."""
        super().add_param_group(param_group)
        if self._hooks is not None:
            self._hooks.watch(self._parameters())

    def synchronize(self) -> None:
        """Reduces whatever the backward passes have left unreduced, so all ranks' gradients agree.

        Call it before you change gradients in a step that comes earlier than
        `backward_passes_per_step`, since until then each rank holds only its own:

        ```python
        optimizer.synchronize()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        with optimizer.skip_synchronize():
            optimizer.step()
        ```
        """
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
        """A context in which `step` takes the gradients as they are. Call `synchronize` first."""
        if self._combines_steps:
            raise AssertionError("Adasum combines steps, so there is no synchronize() to skip")
        self._is_skipping = True
        try:
            yield
        finally:
            self._is_skipping = False

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        """Reduces any gradients that are left, and takes the wrapped optimizer's step.

        With a `closure`, the gradients are reduced in each call of it. For LBFGS, so is the loss.
        """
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
        """Clears the gradients. Between `backward()` and `step()`, call `synchronize` first."""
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
        """Loads the wrapped optimizer's state, and forgets the passes of an unfinished step."""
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
