"""Training that goes on when ranks are lost, and takes in new ones.

Keep what training needs in a `State`, commit it now and then, and decorate the training function
with `run`. `halay run --min-np` starts an elastic job. Under any other launch, the same program is
a job of fixed size.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from halay import _job
from halay._objects import broadcast_object
from halay._plans import failure_behind
from halay._process_sets import channel_of, global_process_set
from halay._rollback import Rollback
from halay.exceptions import HalayError, HostsUpdatedInterrupt

__all__ = ["ObjectState", "State", "run"]

Result = TypeVar("Result")


class State:
    """What training needs in order to resume. A subclass defines `save`, `restore` and `sync`."""

    def __init__(self, bcast_object: object = None, get_rank: object = None) -> None:
        """Subclasses written for Horovod pass two functions, which Halay does not need."""
        self._reset_callbacks: list[Callable[[], object]] = []

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """Has each function called after a change of ranks, such as to rescale a learning rate."""
        self._reset_callbacks.extend(callbacks)

    def on_reset(self) -> None:
        """Calls `reset` and then the reset callbacks. `run` calls it when the ranks change."""
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def commit(self) -> None:
        """Saves the state as the point to go back to, and then calls `check_host_updates`.

        All ranks must call it at the same step.
        """
        self.save()
        if _job.running is not None:
            _job.running.member.note_commit()
        self.check_host_updates()

    def check_host_updates(self) -> None:
        """Raises HostsUpdatedInterrupt on all ranks if hosts have joined the job or left it."""
        job = _job.running
        if job is not None and job.is_elastic and job.member.have_hosts_changed():
            raise HostsUpdatedInterrupt

    def save(self) -> None:
        """Keeps a copy of the state in memory."""
        raise NotImplementedError

    def restore(self) -> None:
        """Sets the state back to the copy that `save` kept."""
        raise NotImplementedError

    def sync(self) -> None:
        """Gives every rank the state of rank 0.

        A new worker can become rank 0. So while `run` calls this method, and only then, `rank()`
        returns 0 on the worker that has the newest commit, and a broadcast from rank 0 spreads the
        newest state.

        If a rank dies during a sync, each survivor goes back to its own last commit. For that to
        work, a `sync` of your own must not write into the copy that `save` kept, though it may
        replace that copy. If it has overwritten the last commit that any survivor held, the job
        ends with an error.
        """
        raise NotImplementedError

    def reset(self) -> None:
        """Adapts the state to a change of ranks. It does nothing unless a subclass overrides it."""

    def _holders(self) -> list[Any]:
        """The objects that keep the saved copies."""
        return [self]


class ObjectState(State):
    """A state whose keyword arguments become its attributes. Each value must be picklable."""

    def __init__(self, bcast_object: Any = None, get_rank: object = None, **kwargs: Any) -> None:
        super().__init__()
        self._bcast_object = bcast_object or broadcast_object
        self._saved_state = copy.deepcopy(kwargs)
        for name, value in kwargs.items():
            setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        # Its presence tells a type checker that the attributes are not known beforehand.
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def save(self) -> None:
        """Keeps a deep copy of the attributes."""
        self._saved_state = copy.deepcopy({name: getattr(self, name) for name in self._saved_state})

    def restore(self) -> None:
        """Sets the attributes back to the values that `save` kept."""
        self._set_attributes()

    def sync(self) -> None:
        """Gives every rank the attributes of rank 0."""
        values = {name: getattr(self, name) for name in self._saved_state}
        self._saved_state = self._bcast_object(values)
        self._set_attributes()

    def _set_attributes(self) -> None:
        for name, value in copy.deepcopy(self._saved_state).items():
            setattr(self, name, value)


def run(func: Callable[..., Result]) -> Callable[..., Result]:
    """Wraps `func(state, ...)`, so that it starts again from the last commit when a rank is lost.

    The state is synced before each call of `func`. Make no collective call between `init` and the
    wrapped function, since a worker that joins later would make it alone. An error that a change of
    ranks cannot cure, such as a mismatch, is raised and not retried.
    """

    @functools.wraps(func)
    def wrapper(state: State, *args: Any, **kwargs: Any) -> Result:
        job = _job.current()
        attempts = _Attempts(job, state)
        while True:
            try:
                attempts.sync()
                result = func(state, *args, **kwargs)
                job.member.finish()
                return result
            except HostsUpdatedInterrupt:
                attempts.keep()
                job.regroup(None)
            except Exception as error:
                cause = _halay_error_in(error)
                if cause is None or not job.member.is_elastic():
                    raise
                attempts.go_back()
                job.regroup(cause._failure)

    return wrapper


class _Attempts:
    """Takes a state from one group of ranks to the next. A sync applies wholly or not at all."""

    def __init__(self, job: _job.Job, state: State) -> None:
        self._job, self._state = job, state
        self._is_first = True
        # Set while a sync is under way.
        self._rollback: Rollback | None = None

    def sync(self) -> None:
        """A newcomer can be rank 0, so the rank with the newest commit stands in for it."""
        job, state, everyone = self._job, self._state, channel_of(global_process_set)
        is_first, self._is_first = self._is_first, False
        if is_first and job.is_elastic:
            # The program may have loaded a checkpoint since it made the state.
            state.save()
        self._rollback = Rollback(state._holders(), job.is_elastic)
        if not is_first:
            # Its calls meet those that a newcomer makes before `run`, so it goes first.
            state.on_reset()
        try:
            source, is_held = job.member.begin_sync()
        except HalayError as error:
            if error.kind != "Checkpoint":
                raise
            fix = "have sync() leave save()'s copy alone, and keep only what can be pickled"
            raise HalayError(f"{error}; {fix}") from None
        # Two copies of one commit cannot tear each other.
        self._rollback.is_at_risk = job.is_elastic and everyone.rank != source and not is_held
        try:
            everyone.lead(source)
            state.sync()
        finally:
            everyone.lead(0)
        state.save()
        self._rollback = None
        job.member.end_sync()

    def keep(self) -> None:
        """Commits, since a rank that was lost meanwhile may have sent others back."""
        if self._rollback is not None:
            self.go_back()
            return
        self._state.save()
        self._job.member.note_commit()

    def go_back(self) -> None:
        rollback, self._rollback = self._rollback, None
        if rollback is not None:
            rollback.put_back()
        self._state.restore()
        if rollback is not None and not rollback.is_intact():
            self._job.member.note_lost_commit()


def _halay_error_in(error: BaseException | None) -> HalayError | None:
    """A framework may have raised an error of its own from Halay's, or from its text."""
    while error is not None and not (isinstance(error, HalayError) and error._failure):
        behind = None if isinstance(error, HalayError) else failure_behind(error)
        error = behind if isinstance(behind, HalayError) else error.__cause__
    return error
