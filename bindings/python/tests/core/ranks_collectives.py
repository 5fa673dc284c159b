"""halay.numpy's collectives, on three ranks."""

import gc
import threading
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from halay import HalayError, _process_sets

INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]
NUMBERS = [*INTEGERS, np.float16, np.float32, np.float64]


def of_rank(rank, dtype=np.float32):
    return (np.arange(6).reshape(3, 2) % 3 + rank).astype(dtype)


def of_all(dtype=np.float32):
    return np.stack([of_rank(rank, dtype) for rank in range(3)])


def assert_same(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert_array_equal(found, expected)


def test_every_op_on_every_type(hvd):
    ops = {
        hvd.Sum: np.sum,
        hvd.Average: np.mean,
        hvd.Min: np.min,
        hvd.Max: np.max,
        hvd.Product: np.prod,
    }
    for dtype in NUMBERS:
        for op, reference in ops.items():
            own = of_rank(hvd.rank(), dtype)
            assert_same(hvd.allreduce(own, op=op), reference(of_all(dtype), axis=0).astype(dtype))
            assert_same(own, of_rank(hvd.rank(), dtype))


def test_the_default_is_an_average_and_average_is_deprecated(hvd):
    assert hvd.allreduce(float(hvd.rank())) == 1
    with pytest.deprecated_call():
        assert hvd.allreduce(float(hvd.rank()), False) == 3
    with pytest.raises(ValueError, match="op alone"):
        hvd.allreduce(1.0, average=True, op=hvd.Sum)
    with pytest.raises(ValueError, match="op is 17"):
        hvd.allreduce(1.0, op=17)


def test_every_form_of_allreduce(hvd):
    mean = of_rank(1)
    own = of_rank(hvd.rank())
    assert_same(hvd.synchronize(hvd.allreduce_async(own)), mean)
    assert_same(hvd.grouped_allreduce([own])[0], mean)
    assert_same(hvd.synchronize(hvd.grouped_allreduce_async([own]))[0], mean)
    for in_place in [
        hvd.allreduce_,
        lambda array: hvd.synchronize(hvd.allreduce_async_(array)),
        lambda array: hvd.grouped_allreduce_([array])[0],
        lambda array: hvd.synchronize(hvd.grouped_allreduce_async_([array]))[0],
    ]:
        own = of_rank(hvd.rank())
        assert in_place(own) is own
        assert_same(own, mean)
    assert hvd.grouped_allreduce([]) == []


def test_scaling_compression_and_adasum(hvd):
    own = of_rank(hvd.rank())
    assert_same(
        hvd.allreduce(own, op=hvd.Sum, prescale_factor=2, postscale_factor=0.25), of_rank(1) * 1.5
    )
    many = np.linspace(1, 2, 100, dtype=np.float32)
    assert_same(hvd.allreduce(many, op=hvd.Max, prescale_factor=0.1), many * np.float32(0.1))
    third = np.float32([1 / 3])
    rounded = hvd.allreduce(third, op=hvd.Max, compression=hvd.Compression.fp16)
    assert_same(rounded, third.astype(np.float16).astype(np.float32))
    assert_allclose(hvd.allreduce(np.eye(3)[hvd.rank()], op=hvd.Adasum), np.ones(3))


def test_a_group_may_mix_types(hvd):
    types = [np.float32, np.int64, np.float32, np.uint8]
    own = [of_rank(hvd.rank(), dtype) * (place + 1) for place, dtype in enumerate(types)]
    sums, rows = hvd.grouped_allreduce(own, op=hvd.Sum), hvd.grouped_allgather(own)
    for place, dtype in enumerate(types):
        assert_same(sums[place], of_rank(1, dtype) * 3 * (place + 1))
        assert_same(rows[place], of_all(dtype).reshape(9, 2) * (place + 1))


def test_bools(hvd):
    own = np.array([True, hvd.rank() == 1, False])
    assert hvd.allreduce(own, op=hvd.Sum).view(np.uint8).tolist() == [1, 1, 0]
    assert hvd.allreduce(own, op=hvd.Product).tolist() == [True, False, False]
    assert hvd.allgather(own).dtype == bool
    with pytest.raises(ValueError, match="bools cannot be averaged"):
        hvd.allreduce(own)


def test_arrays_that_are_not_plain(hvd):
    whole = np.full((4, 4), float(hvd.rank()))
    hvd.allreduce_(whole[:, ::2].T)
    assert_same(whole, np.tile([1.0, hvd.rank()], (4, 2)))
    frozen = np.frombuffer(np.float32(hvd.rank()).tobytes(), np.float32)
    unaligned = np.frombuffer(b"\0" + frozen.tobytes(), np.float32, offset=1)
    for array in [frozen, unaligned, frozen.astype(">f4"), memoryview(frozen)]:
        assert_same(hvd.allreduce(array), np.float32([1]))
    with pytest.raises(ValueError, match="writable"):
        hvd.allreduce_(frozen)
    for array in [np.zeros(2, complex), np.array(["a"]), np.array([None]), np.zeros(1, "M8[s]")]:
        with pytest.raises(ValueError, match="type is not supported"):
            hvd.allreduce(array)
    assert hvd.allreduce(np.zeros((0, 3))).shape == (0, 3)


def test_allocated_arrays_are_reduced_in_place_and_outlive_the_world(hvd):
    array = hvd.alloc((100, 300), np.int64)
    assert_same(array, np.zeros((100, 300), np.int64))
    array += hvd.rank()
    hvd.allreduce_(array, op=hvd.Sum)
    assert hvd.alloc(0).shape == (0,)
    with pytest.raises(ValueError, match="negative"):
        hvd.alloc(-1)
    hvd.shutdown()
    assert (array == 3).all()


def test_dlpack_crosses_with_no_copy(hvd):
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    group = _process_sets.channel_of(hvd.global_process_set).group
    for lend in [Foreign, np.ndarray.__dlpack__]:
        own = of_rank(hvd.rank())
        group.allreduce("lent", [lend(own)], None, hvd.Average).wait()
        assert_same(own, of_rank(1))
        with pytest.raises(ValueError, match="not contiguous"):
            group.allreduce("lent", [lend(own.T)], None, hvd.Sum)
    with pytest.raises(ValueError, match="no tensor or array"):
        group.allreduce("lent", ["text"], None, hvd.Sum)


def test_a_versioned_dlpack_capsule_is_written_only_if_its_owner_allows(hvd):
    if np.lib.NumpyVersion(np.__version__) < "2.1.0":
        pytest.skip("this NumPy makes no versioned capsules")
    group = _process_sets.channel_of(hvd.global_process_set).group
    own = of_rank(hvd.rank())
    group.allreduce("versioned", [own.__dlpack__(max_version=(1, 0))], None, hvd.Average).wait()
    assert_same(own, of_rank(1))
    copied = own.__dlpack__(max_version=(1, 0), copy=True)
    own.flags.writeable = False
    for capsule in [copied, own.__dlpack__(max_version=(1, 0))]:
        with pytest.raises(ValueError, match="read-only"):
            group.allreduce("versioned", [capsule], None, hvd.Sum)


def test_bitwise_ops_take_integers_and_bools(hvd):
    for own in [np.array([8 | 1 << hvd.rank()]), np.arange(4) <= hvd.rank()]:
        rows = hvd.allgather(own[None])
        for op in ["And", "Or", "Xor"]:
            wanted = getattr(np, f"bitwise_{op.lower()}").reduce(rows)
            assert_same(hvd.allreduce(own, op=getattr(hvd, f"Bit{op}")), wanted)
    with pytest.raises(ValueError, match="only to integers"):
        hvd.allreduce(1.0, op=hvd.BitOr)


def test_allgather_takes_any_number_of_rows(hvd):
    for dtype in NUMBERS:
        own = np.full((hvd.rank(), 2), hvd.rank(), dtype)
        expected = np.array([[1, 1], [2, 2], [2, 2]], dtype)
        assert_same(hvd.allgather(own), expected)
    assert_same(hvd.synchronize(hvd.allgather_async(own)), expected)
    assert_same(hvd.synchronize(hvd.grouped_allgather_async([own]))[0], expected)
    assert hvd.allgather(np.zeros((hvd.rank(), 0))).shape == (3, 0)
    with pytest.raises(HalayError, match="a scalar has none"):
        hvd.allgather(1.0)


def test_broadcast(hvd):
    own = of_rank(hvd.rank())
    assert_same(hvd.broadcast(own, 2), of_rank(2))
    assert_same(hvd.synchronize(hvd.broadcast_async(own, 1)), of_rank(1))
    assert_same(own, of_rank(hvd.rank()))
    hvd.synchronize(hvd.broadcast_async_(own[:, 0], 2))
    hvd.broadcast_(own[:, 1], 2)
    assert_same(own, of_rank(2))
    with pytest.raises(ValueError, match="root_rank is 3"):
        hvd.broadcast(own, 3)


def test_alltoall(hvd):
    rank = hvd.rank()
    own = np.arange(6) + 10 * rank
    assert hvd.alltoall(own).tolist() == [
        sender + 2 * rank + row for sender in (0, 10, 20) for row in (0, 1)
    ]
    rows, counts = hvd.alltoall(own, [0, 1, 2])
    assert rows.tolist() == [[], [0, 10, 20], [1, 2, 11, 12, 21, 22]][rank]
    assert_same(counts, np.int32([rank] * 3))
    assert hvd.synchronize(hvd.alltoall_async(own))[1].tolist() == [2, 2, 2]
    for splits in [[1, 1], [3, 3, 3], [1, -1, 1], [1.0, 1.0, 1.0], [[1, 1, 1]]]:
        with pytest.raises(ValueError, match="splits"):
            hvd.alltoall(own, splits)
    with pytest.raises(ValueError, match="do not divide"):
        hvd.alltoall(own[:4])


def test_reducescatter_gives_the_first_ranks_the_extra_rows(hvd):
    own = np.arange(8.0).reshape(4, 2) + hvd.rank() - 1
    share = np.array_split(np.arange(8.0).reshape(4, 2), 3)[hvd.rank()]
    assert_same(hvd.reducescatter(own), share)
    assert_same(hvd.synchronize(hvd.reducescatter_async(own, op=hvd.Sum)), share * 3)
    assert_same(hvd.grouped_reducescatter([own], postscale_factor=2)[0], share * 2)
    assert_same(hvd.synchronize(hvd.grouped_reducescatter_async([own]))[0], share)
    with pytest.raises(HalayError, match="Sum or Average"):
        hvd.reducescatter(own, op=hvd.Max)
    with pytest.raises(ValueError, match="a scalar has none"):
        hvd.reducescatter(1.0)


def test_names_match_in_any_order_and_from_any_thread(hvd):
    sums = {}

    def reduce(number):
        sums[number] = hvd.allreduce(number, name=str(number), op=hvd.Sum)

    threads = [
        threading.Thread(target=reduce, args=[number]) for number in np.roll(range(8), hvd.rank())
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sums == {number: 3 * number for number in range(8)}


def test_handles(hvd):
    if hvd.rank() == 0:
        handle = hvd.allreduce_async(1.0, name="late")
        assert not hvd.poll(handle)
        with pytest.raises(ValueError, match="late"):
            hvd.allreduce_async(1.0, name="late")
    hvd.barrier()
    if hvd.rank() > 0:
        handle = hvd.allreduce_async(1.0, name="late")
    while not hvd.poll(handle):
        pass
    assert (hvd.synchronize(handle), hvd.synchronize(handle)) == (1, None)
    with pytest.raises(ValueError, match="handle"):
        hvd.poll(handle)


def test_a_call_keeps_its_array_alive_and_no_longer(hvd):
    group = _process_sets.channel_of(hvd.global_process_set).group
    array = np.ones(1000)
    watch = weakref.ref(array)
    if hvd.rank() == 0:
        group.allreduce("dropped", [array], None, hvd.Sum)
        del array
        gc.collect()
        assert watch() is not None
        hvd.barrier()
    else:
        hvd.barrier()
        group.allreduce("dropped", [array], None, hvd.Sum).wait()
        assert array.sum() == 3000
        del array
    hvd.barrier()
    hvd.barrier()
    assert watch() is None


def test_a_mismatch_fails_one_call_and_names_the_ranks(hvd):
    is_odd = hvd.rank() == 2
    for call in [
        lambda: hvd.allreduce(np.zeros(3 + is_odd)),
        lambda: hvd.allreduce(np.zeros(3, np.int32 if is_odd else np.float32)),
        lambda: hvd.grouped_allreduce([np.zeros(3), np.zeros(3, int if is_odd else float)]),
        lambda: hvd.broadcast(np.zeros(3), int(is_odd)),
    ]:
        with pytest.raises(HalayError, match=r"^Mismatched .* rank 2") as caught:
            call()
        assert caught.value.kind == "Mismatch"
    assert hvd.allreduce(1, op=hvd.Sum) == 3


def test_join(hvd):
    sums = [hvd.allreduce(1, name="step", op=hvd.Sum) for _ in range(hvd.rank() + 1)]
    assert sums == [3, 2, 1][: hvd.rank() + 1]
    assert hvd.join() == 2


def test_objects(hvd):
    rank = hvd.rank()
    assert hvd.broadcast_object((lambda: rank) if rank == 1 else None, 1)() == 1
    assert hvd.allgather_object({"rank": "x" * rank}) == [{"rank": "x" * n} for n in range(3)]
    awkward = threading.Lock() if rank == 1 else None
    for call in [lambda: hvd.broadcast_object(awkward, 1), lambda: hvd.allgather_object(awkward)]:
        with pytest.raises(HalayError, match="rank 1 cannot pickle"):
            call()
