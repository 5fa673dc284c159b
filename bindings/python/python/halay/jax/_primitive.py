"""One primitive for all collectives: its shapes, derivatives, batching, and call of the handler.

It has an ordered effect. So XLA runs a thread's calls one at a time, in the order of its program,
and neither drops nor merges any.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax._src import core, dispatch, effects
from jax.extend.core import Effect, Primitive
from jax.interpreters import ad, batching, mlir

from halay import _job
from halay._basics import Adasum, Average, Sum
from halay._eager import Scales
from halay._native import Residual, xla_handlers
from halay._plans import UNSCALED, write_plan
from halay._process_sets import ProcessSet, channel_of
from halay._threads import thread_digest

_TARGET = "halay_collective"


@dataclass(frozen=True)
class Call:
    operation: str
    name: str | None
    process_set: ProcessSet
    op: int = Sum
    scales: Scales = UNSCALED
    root_rank: int = 0
    compression: str | None = None
    residuals: tuple[Residual, ...] = ()
    rows: tuple[int, ...] = ()
    """Those of each result, unless it has its input's shape."""
    splits: tuple[int, ...] | None = None
    thread: int = field(default_factory=thread_digest)

    def derived(self, role: str, places: Sequence[int], **changes: Any) -> Call:
        """The call for the derivatives of the inputs at `places`."""
        name, rows = (
            self.name and f"{self.name}.{role}",
            self.rows and [self.rows[n] for n in places],
        )
        return replace(self, **{"name": name, "rows": tuple(rows), "residuals": (), **changes})


class _Communication(Effect):  # type: ignore[misc]
    pass


_COMMUNICATION = _Communication()
_collective = Primitive("halay")
_collective.multiple_results = True


def bind(call: Call, arrays: Sequence[Any]) -> list[Any]:
    return list(_collective.bind(*arrays, call=call)) if arrays else []


def wait_for_calls() -> None:
    """Lets this thread's calls end, and keeps a failed one from failing the next."""
    with contextlib.suppress(RuntimeError):
        jax.effects_barrier()
    dispatch.runtime_tokens.clear()


def _leave_world() -> None:
    wait_for_calls()
    # Compiled programs hold shapes that depend on the size.
    jax.clear_caches()


def _shapes(*inputs: Any, call: Call) -> tuple[list[Any], set[Effect]]:
    shapes = [(rows, *each.shape[1:]) for rows, each in zip(call.rows, inputs)]
    shapes = shapes or [each.shape for each in inputs]
    return [each.update(shape=s, weak_type=False) for each, s in zip(inputs, shapes)], {
        _COMMUNICATION
    }


def _lower(context: Any, *operands: Any, call: Call) -> Any:
    codec = None if call.compression is None else (call.compression, list(call.residuals))
    how: dict[str, Any] = {"op": call.op, "scales": call.scales, "root_rank": call.root_rank}
    plan = write_plan(
        call.operation, call.name, call.process_set, codec=codec, thread=call.thread, **how
    )
    # XLA copies an input that it needs again, which a gradient is not.
    in_place = () if call.rows else range(1, len(operands) + 1)
    rule = jax.ffi.ffi_lowering(
        _TARGET, has_side_effect=True, operand_output_aliases={each: each for each in in_place}
    )
    token = core.abstract_token
    with_token = context.replace(
        avals_in=[token, *context.avals_in], avals_out=[token, *context.avals_out]
    )
    before = context.tokens_in.get(_COMMUNICATION)
    after, *results = rule(with_token, before, *operands, plan=plan, splits=json.dumps(call.splits))
    context.set_tokens_out(context.tokens_in.update_tokens(mlir.TokenSet({_COMMUNICATION: after})))
    return results


def _differentiate(primals: Sequence[Any], tangents: Sequence[Any], *, call: Call) -> Any:
    if call.op not in (Sum, Average):
        raise NotImplementedError(
            f"only a sum or an average has a derivative, and op is {call.op}; put "
            "jax.lax.stop_gradient around this call's input"
        )
    results = bind(call, primals)
    places = [place for place, each in enumerate(tangents) if not isinstance(each, ad.Zero)]
    found = dict(zip(places, bind(call.derived("tangent", places), [tangents[n] for n in places])))
    zeros = (ad.Zero(jax.typeof(each).to_tangent_aval()) for each in results)
    return results, [found.get(place, zero) for place, zero in enumerate(zeros)]


def _transpose(cotangents: Sequence[Any], *inputs: Any, call: Call) -> list[Any]:
    """These are the true transposes: the gradient of the sum of all ranks' losses."""
    given = list(map(ad.instantiate_zeros, cotangents))
    channel, places = channel_of(call.process_set), range(len(given))
    if call.operation == "broadcast":
        results = bind(call.derived("gradient", places, operation="allreduce"), given)
        if channel.group.rank != channel.root(call.root_rank):
            results = list(map(jnp.zeros_like, results))
    elif call.operation == "allreduce":
        results = bind(call.derived("gradient", places), given)
    else:
        shapes = (
            each.aval.shape if ad.is_undefined_primal(each) else each.shape for each in inputs
        )
        inverses = {"allgather": "reducescatter", "reducescatter": "allgather"}
        operation, rows = inverses.get(call.operation, "alltoall"), tuple(s[0] for s in shapes)
        results = bind(call.derived("gradient", places, operation=operation, rows=rows), given)
        if call.operation == "reducescatter":
            factor = call.scales[0] * call.scales[1] / (channel.size if call.op == Average else 1)
            results = [each * factor for each in results]
    return [r if ad.is_undefined_primal(each) else None for r, each in zip(results, inputs)]


def _batch(_: object, arrays: Sequence[Any], axes: Sequence[int | None], *, call: Call) -> Any:
    """The batch goes to one axis on all ranks, behind any rows."""
    if call.op == Adasum and any(axis is not None for axis in axes):
        raise NotImplementedError("Adasum combines whole tensors; use jax.lax.map, and not vmap")
    to = 1 if call.rows else 0
    moved = [each if at is None else jnp.moveaxis(each, at, to) for each, at in zip(arrays, axes)]
    return bind(call, moved), [None if axis is None else to for axis in axes]


for _allowed in (
    effects.ordered_effects,
    effects.lowerable_effects,
    effects.control_flow_allowed_effects,
    effects.custom_derivatives_allowed_effects,
    effects.remat_allowed_effects,
):
    _allowed.add_type(_Communication)
for _platform, _address in zip(("cpu", "CUDA"), xla_handlers()):
    _capsule = jax.ffi.pycapsule(ctypes.CFUNCTYPE(None)(_address))
    jax.ffi.register_ffi_target(_TARGET, _capsule, _platform)
dispatch.simple_impl(_collective)
_collective.def_effectful_abstract_eval(_shapes)
mlir.register_lowering(_collective, _lower)
ad.primitive_jvps[_collective] = _differentiate
ad.primitive_transposes[_collective] = _transpose
batching.fancy_primitive_batchers[_collective] = _batch
_job.before_leaving.append(_leave_world)
