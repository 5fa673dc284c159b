"""What scripts in the style of TensorFlow 1 use: an optimizer, and a hook for the first weights."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from halay._basics import Adasum
from halay.tensorflow._contents import contents_of
from halay.tensorflow._exchanges import broadcast_variables
from halay.tensorflow._gradients import Gradients
from halay.tensorflow._graphs import as_written

v1 = tf.compat.v1
Pairs = Sequence[tuple[Any, Any]]


def broadcast_global_variables(root_rank: int) -> tf.Operation:
    """An operation that gives the graph's variables the values that they have on `root_rank`."""
    if v1.executing_eagerly_outside_functions():
        raise RuntimeError(
            "only a TF1 graph has global variables; call broadcast_variables(model.variables, "
            "root_rank) instead"
        )
    return broadcast_variables(v1.global_variables(), root_rank)


class BroadcastGlobalVariablesHook(v1.train.SessionRunHook):  # type: ignore[misc,name-defined]
    """A session hook that starts every rank from the global variables of `root_rank`.

    These include the step number, so all ranks resume from the root's checkpoint and stop together.
    If one rank stops early, the other ranks' next step fails and names it.
    """

    def __init__(self, root_rank: int, device: str = "") -> None:
        super().__init__()
        self.root_rank = root_rank
        self.bcast_op: tf.Operation | None = None

    def begin(self) -> None:
        """Adds the broadcast to the graph."""
        if self.bcast_op is None or self.bcast_op.graph is not v1.get_default_graph():
            self.bcast_op = broadcast_global_variables(self.root_rank)

    def after_create_session(self, session: Any, coord: object) -> None:
        """Runs the broadcast."""
        session.run(self.bcast_op)


class SessionOptimizer(v1.train.Optimizer):  # type: ignore[misc,name-defined]
    """What `DistributedOptimizer` returns for a `tf.compat.v1.train.Optimizer`."""

    def __init__(
        self, optimizer: Any, name: str, exchange: Gradients, passes: int, averages_passes: bool
    ) -> None:
        super().__init__(use_locking=False, name=name)
        self._optimizer, self._exchange = optimizer, exchange
        self._passes, self._divisor = passes, passes if averages_passes else 1
        self._is_due: tf.Tensor | None = None

    def register_local_var(self, var: tf.Variable) -> None:
        """Keeps a variable's gradient on its rank."""
        self._exchange.keep_local(var)

    @as_written
    def compute_gradients(self, *args: Any, **kwargs: Any) -> Pairs:
        """Returns the combined gradients, each with its variable. Under Adasum, this rank's own."""
        gradients, variables = zip(*self._optimizer.compute_gradients(*args, **kwargs))
        if self._passes == 1:
            return list(zip(self._combined(gradients, variables), variables))
        return list(zip(self._accumulate(gradients, variables), variables))

    @as_written
    def apply_gradients(
        self, grads_and_vars: Iterable[Any], global_step: Any = None, name: str | None = None
    ) -> Any:
        """Updates the variables in the last pass of each step. `global_step` counts every pass."""
        pairs = list(grads_and_vars)
        if self._is_due is None:
            return self._apply(pairs, global_step, name)
        update = tf.cond(self._is_due, lambda: tf.group(self._apply(pairs, None, name)), tf.no_op)
        with tf.control_dependencies([update]):
            return tf.no_op() if global_step is None else tf.group(global_step.assign_add(1))

    def get_slot(self, *args: Any, **kwargs: Any) -> Any:
        """Returns a slot of the wrapped optimizer."""
        return self._optimizer.get_slot(*args, **kwargs)

    def get_slot_names(self) -> Any:
        """Returns the names of the wrapped optimizer's slots."""
        return self._optimizer.get_slot_names()

    def variables(self) -> Any:
        """Returns the wrapped optimizer's variables."""
        return self._optimizer.variables()

    def _combined(self, gradients: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        is_later = self._exchange.op == Adasum
        return list(gradients) if is_later else self._exchange(gradients, variables)

    def _apply(self, pairs: Pairs, global_step: Any, name: str | None) -> Any:
        if self._exchange.op != Adasum:
            return self._optimizer.apply_gradients(pairs, global_step, name)
        is_local = self._exchange.is_local
        shared = [each for gradient, each in pairs if gradient is not None and not is_local(each)]
        starts = [tf.raw_ops.DeepCopy(x=each.read_value()) for each in shared]
        with tf.control_dependencies(starts):
            update = self._optimizer.apply_gradients(pairs, global_step, name)
        with tf.control_dependencies([update]):
            steps = [each.read_value() - start for each, start in zip(shared, starts)]
        steps = self._exchange(steps, shared)
        return tf.group([v.assign(start + step) for v, start, step in zip(shared, starts, steps)])

    def _accumulate(self, gradients: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        """The sums so far. On the last pass they are combined, and start again."""
        if v1.executing_eagerly_outside_functions():
            raise NotImplementedError(
                "with a TF1 optimizer, backward_passes_per_step needs a TF1 graph; use one of Keras"
            )
        used = [(g, each) for g, each in zip(gradients, variables) if g is not None]
        count = _accumulator([], tf.int32)
        sums = [_accumulator(each.shape, each.dtype.base_dtype) for _, each in used]
        number = count + 1
        self._is_due = tf.equal(number, self._passes)
        totals = [total + tf.convert_to_tensor(g) for total, (g, _) in zip(sums, used)]

        def finish() -> list[Any]:
            means = [total / self._divisor for total in totals]
            return self._combined(means, [each for _, each in used])

        results = tf.cond(self._is_due, finish, lambda: totals)
        stores = [
            variable.assign(tf.where(self._is_due, tf.zeros_like(value), value))
            for variable, value in zip([count, *sums], [number, *totals])
        ]
        with tf.control_dependencies(stores):
            done = iter([tf.identity(result) for result in results])
        return [None if gradient is None else next(done) for gradient in gradients]


def _accumulator(shape: Any, dtype: tf.DType) -> tf.Variable:
    """It is a local variable, so it is neither broadcast nor saved."""
    with tf.init_scope():
        variable = v1.Variable(
            tf.zeros(shape, dtype),
            trainable=False,
            collections=[v1.GraphKeys.LOCAL_VARIABLES],
            name="halay_accumulator",
            use_resource=True,
        )
        contents_of(variable.graph).accumulators.append(variable)
    return variable
