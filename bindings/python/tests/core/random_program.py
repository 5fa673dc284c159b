"""A random program of collectives and misuse, checked against NumPy.

usage: halay run -np N python random_program.py SEED STEPS

All ranks draw the same program, and each can work out every other's input. Inputs are small whole
numbers, so that results are exact in every type and in any order of summation.
"""

import contextlib
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import halay.numpy as hvd

TYPES = [*(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)), "f2", "f4", "f8"]
FOLDS = {hvd.Sum: np.sum, hvd.Min: np.min, hvd.Max: np.max, hvd.Product: np.prod}
KINDS = ["allreduce"] * 3 + ["allgather", "broadcast", "alltoall", "reducescatter"]

draw = random.Random(int(sys.argv[1]))
checked = Counter()


class Call:
    """One collective, as all of its set's members make it."""

    def __init__(self, kind=None, process_set=None, named=None):
        self.kind, self.set = kind or draw.choice(KINDS), process_set or draw.choice(sets)
        self.seed, self.ranks = draw.getrandbits(32), self.set.ranks
        self.name = str(self.seed) if (draw.random() < 0.5 if named is None else named) else None
        self.op = draw.choice(list(FOLDS)) if self.kind == "allreduce" else hvd.Sum
        self.root, self.is_strided = draw.choice(self.ranks), draw.random() < 0.25
        self.is_grouped = self.kind not in ("broadcast", "alltoall") and draw.random() < 0.3
        self.in_place = self.kind in ("allreduce", "broadcast") and draw.random() < 0.5
        self.specs = [
            (
                draw.choice(TYPES),
                draw.choice([0, 1, 2, 7, 50, 3001]),
                draw.choice([(), (3,), (2, 5)]),
            )
            for _ in range(draw.randint(1, 4) if self.is_grouped else 1)
        ]

    def splits(self, rank):
        return np.random.default_rng([self.seed, rank]).integers(0, 4, len(self.ranks))

    def inputs(self, rank):
        source, arrays = np.random.default_rng([self.seed, rank]), []
        for dtype, rows, rest in self.specs:
            if self.kind == "allgather":
                rows = source.integers(0, rows + 1)
            elif self.kind == "alltoall":
                rows = self.splits(rank).sum()
            top = 3 if self.op == hvd.Product else 12
            arrays.append(source.integers(0, top, (rows, *rest)).astype(dtype))
        return arrays

    def expected(self, ranks):
        place = self.ranks.index(hvd.rank())
        for parts in zip(*map(self.inputs, ranks)):
            if self.kind == "allgather":
                yield np.concatenate(parts)
            elif self.kind == "broadcast":
                yield parts[ranks.index(self.root)]
            elif self.kind == "alltoall":
                cuts = [np.cumsum(self.splits(rank)) for rank in ranks]
                yield np.concatenate([np.split(*pair)[place] for pair in zip(parts, cuts)])
            else:
                whole = FOLDS[self.op](parts, axis=0).astype(parts[0].dtype)
                yield (
                    whole if self.kind == "allreduce" else np.array_split(whole, len(ranks))[place]
                )

    def start(self, arrays=None):
        arrays = arrays or self.inputs(hvd.rank())
        if self.is_strided:
            arrays = [np.repeat(array, 2, axis=0)[::2] for array in arrays]
        self.arrays = arrays
        how = {"name": self.name, "process_set": self.set}
        if self.kind == "broadcast":
            how["root_rank"] = self.root
        elif self.kind == "alltoall":
            how["splits"] = self.splits(hvd.rank())
        elif self.kind != "allgather":
            how["op"] = self.op
        function = "grouped_" * self.is_grouped + self.kind + "_async" + "_" * self.in_place
        self.handle = getattr(hvd, function)(arrays if self.is_grouped else arrays[0], **how)
        return self

    def check(self, ranks=None):
        result = hvd.synchronize(self.handle)
        found = result if self.is_grouped else [result[0] if self.kind == "alltoall" else result]
        expected = list(self.expected(ranks or self.ranks))
        assert len(found) == len(expected), vars(self)
        for array, wanted in zip(self.arrays if self.in_place else found, expected):
            assert array.dtype == wanted.dtype and np.array_equal(array, wanted), vars(self)
        checked["calls"] += 1

    def run(self):
        if self.set.included():
            self.start().check()


def own_order(calls):
    calls = [call for call in calls if call.set.included()]
    random.Random(hvd.rank()).shuffle(calls)
    return calls


def unreadable(call):
    """Arguments that every kind of call refuses."""
    return [np.full(len(call.ranks) * 4, None)]


def one_call():
    Call().run()


def many_in_flight():
    calls = [Call() for _ in range(draw.randint(2, 12))]
    for call in [call for call in calls if not call.name and call.set.included()]:
        call.start()
    for call in own_order([call for call in calls if call.name]):
        call.start()
    for call in own_order(calls):
        call.check()


def named_calls_in_threads():
    calls = [Call(named=True) for _ in range(draw.randint(2, 6))]
    with ThreadPoolExecutor(len(calls)) as pool:
        list(pool.map(Call.run, own_order(calls)))


def uneven_data():
    calls = [Call("allreduce") for _ in range(draw.randint(1, 6))]
    batches = [draw.randint(0, len(calls)) for _ in range(hvd.size())]
    for step, call in enumerate(calls[: batches[hvd.rank()]]):
        if call.set.included():
            call.start().check([rank for rank in call.ranks if batches[rank] > step])
    hvd.join()


def a_call_that_all_refuse():
    call = Call()
    if call.set.included():
        with pytest.raises(ValueError, match="not supported"):
            call.start(unreadable(call))
    Call(process_set=call.set).run()


def a_refused_call_on_one_rank_alone():
    call = Call()
    if hvd.rank() == call.root:
        with pytest.raises(ValueError, match="not supported"):
            call.start(unreadable(call))
    Call(process_set=call.set, named=False).run()


def a_mismatch():
    call = Call("allreduce", hvd.global_process_set)
    with pytest.raises(hvd.HalayError, match="Mismatched"):
        hvd.synchronize(call.start([np.zeros(3 + (hvd.rank() == call.root))]).handle)


def overlapping_calls():
    call = Call("allreduce", hvd.global_process_set)
    call.specs[0], call.in_place = ("f4", 50, (3,)), True
    view = draw.choice([np.s_[:], np.s_[49:], np.s_[::-1], np.s_[:, 1]])
    second = draw.choice([hvd.allreduce, hvd.allreduce_, hvd.allgather])
    call.is_strided = False
    call.start()
    with pytest.raises(ValueError, match="shares memory"):
        second(call.arrays[0][view])
    call.check()
    with pytest.raises(ValueError, match="share memory"):
        hvd.grouped_allreduce_([call.arrays[0], call.arrays[0][10:]])


def a_dropped_handle():
    call = Call()
    if call.set.included():
        call.start()
    Call(process_set=call.set).run()


@contextlib.contextmanager
def a_job_that_may_fail():
    """An error is as good as the right result, and a new job follows."""
    hvd.barrier()
    try:
        yield
    except hvd.HalayError as error:
        assert error.kind in ("Mismatch", "PeerLeft"), error
        checked["errors"] += 1
    hvd.shutdown()
    start()


def twins(count):
    """Calls that only their order tells apart."""
    calls = [Call("allreduce", hvd.global_process_set, named=False) for _ in range(count)]
    for call in calls:
        vars(call).update(vars(calls[0]), seed=call.seed, specs=[("i8", 50, ())], op=hvd.Sum)
    return calls


def going_on_after_a_call_that_the_others_make():
    calls = twins(3)
    with a_job_that_may_fail():
        for call in calls:
            is_bad = call is calls[0] and hvd.rank() == call.root
            with contextlib.suppress(ValueError):
                call.start(unreadable(call) if is_bad else None).check()


def unnamed_calls_in_threads():
    calls = twins(2)

    def run_late(call):
        time.sleep(0.05 * (1 + (calls.index(call) + hvd.rank()) % 2))
        call.run()

    with a_job_that_may_fail(), ThreadPoolExecutor(2) as pool:
        list(pool.map(run_late, calls))


def start():
    global sets
    hvd.init()
    everyone = range(hvd.size())
    lists = {tuple(sorted(draw.sample(everyone, draw.randrange(1, hvd.size())))) for _ in range(3)}
    sets = [hvd.global_process_set] * 2 + [hvd.add_process_set(ranks) for ranks in sorted(lists)]


COMMON = [one_call] * 4 + [many_in_flight, named_calls_in_threads, uneven_data, a_mismatch]
COMMON += [a_call_that_all_refuse, a_refused_call_on_one_rank_alone, overlapping_calls]
COMMON += [a_dropped_handle]
program = draw.choices(COMMON, k=int(sys.argv[2]))
program += [going_on_after_a_call_that_the_others_make, unnamed_calls_in_threads]
draw.shuffle(program)

start()
for step in program:
    step()
hvd.barrier()
print(checked["calls"], checked["errors"])
