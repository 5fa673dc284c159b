"""The values of the collectives."""

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
from modes import BAD_ARGUMENTS, FAILURES, RANK, RANKS, SIZE, eager, every_mode, session, traced
from numpy.testing import assert_allclose, assert_array_equal

import halay.tensorflow as hvd

TOTAL = sum(rank + 1 for rank in RANKS)
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
TYPES = [*INTEGERS, "float16", ml_dtypes.bfloat16, "float32", "float64", "bool"]


def rows_of(rank, count=None):
    """Rank r has r rows, unless all have `count`."""
    return np.arange(2.0 * (rank if count is None else count)).reshape(-1, 2) + 100 * rank


@every_mode
def test_every_operation(run):
    def reduce():
        mine = tf.constant([RANK + 1.0])
        ops = (None, hvd.Sum, hvd.Min, hvd.Max, hvd.Product)
        return [hvd.allreduce(mine, op=op)[0] for op in ops]

    assert run(reduce) == [TOTAL / SIZE, TOTAL, 1, SIZE, np.prod(np.arange(SIZE) + 1)]


@every_mode
def test_every_type_keeps_its_type(run):
    def of(rank):
        return [np.full((2, 3), rank + 1).astype(dtype) for dtype in TYPES]

    def calls():
        sums = hvd.grouped_allreduce(of(RANK), op=hvd.Sum)
        return sums, hvd.grouped_allgather(of(RANK)), [hvd.broadcast(x, 1) for x in of(RANK)]

    for dtype, total, gathered, sent, *parts in zip(TYPES, *run(calls), *map(of, RANKS)):
        assert total.dtype == gathered.dtype == sent.dtype == np.dtype(dtype)
        assert (total == np.array(TOTAL).astype(dtype)).all()
        assert (gathered == np.concatenate(parts)).all()
        assert (sent == parts[1]).all()


@every_mode
def test_scalars_empty_tensors_and_empty_lists(run):
    def calls():
        return hvd.grouped_allreduce([1.0, tf.zeros([0, 3])], op=hvd.Sum), hvd.grouped_allreduce([])

    (scalar, empty), nothing = run(calls)
    assert (scalar, empty.shape, nothing) == (SIZE, (0, 3), [])


@every_mode
def test_arguments_in_horovods_order(run):
    def calls():
        x, fp16, everyone = tf.fill([SIZE], 1.0001), hvd.Compression.fp16, hvd.global_process_set
        return [
            hvd.allreduce(x, None, "", "", fp16, hvd.Sum, 2.0, 3.0, "a", everyone, True),
            hvd.grouped_allreduce([x], None, "", "", fp16, hvd.Sum, 2.0, 3.0, everyone, True, "b")[
                0
            ],
            hvd.reducescatter(x, "", fp16, hvd.Sum, "c", everyone, True, 2.0, 3.0),
            hvd.grouped_reducescatter([x], "", fp16, hvd.Sum, everyone, 2.0, 3.0)[0],
        ]

    # In 16 bits, 1.0001 is 1.
    for result in run(calls):
        assert result.dtype == np.float32
        assert_array_equal(result, 6 * SIZE)


def test_average_is_the_old_way_to_give_op():
    with pytest.warns(DeprecationWarning, match="give op"):
        assert hvd.allreduce(1.0, False) == SIZE
    with pytest.raises(ValueError, match="both average and op"):
        hvd.allreduce(1.0, True, op=hvd.Sum)


def test_adasum_adds_orthogonal_vectors():
    assert_allclose(hvd.allreduce(tf.one_hot(RANK, SIZE), op=hvd.Adasum), np.ones(SIZE))


def test_inputs_and_earlier_results_are_left_alone():
    """They are large enough for their memory to be used again once they are dropped."""
    mine = tf.fill([1 << 16], float(RANK))
    first = hvd.allreduce(mine, op=hvd.Max)
    variable = tf.Variable(hvd.allreduce(mine, op=hvd.Sum))
    view = hvd.broadcast(mine, 1)[:16]
    for _ in range(3):
        hvd.allreduce(mine + 7)
    assert_array_equal(mine, RANK)
    assert_array_equal(first, SIZE - 1)
    assert_array_equal(variable, sum(RANKS))
    assert_array_equal(view, 1)


def test_a_dropped_result_gives_its_memory_to_the_next():
    mine = tf.zeros([1 << 17])
    assert len({np.asarray(hvd.allreduce(mine)).ctypes.data for _ in range(4)}) == 1


@every_mode
@pytest.mark.parametrize("op", [hvd.Sum, hvd.Average])
def test_indexed_slices_are_gathered(run, op):
    def calls():
        slices = tf.IndexedSlices(tf.ones([2, 2]), tf.constant([0, RANK + 1]), tf.constant([9, 2]))
        dense, sparse = hvd.grouped_allreduce([tf.ones([1]), slices], op=op)
        assert isinstance(sparse, tf.IndexedSlices)
        return (
            dense,
            tf.convert_to_tensor(sparse),
            tf.convert_to_tensor(hvd.allreduce(slices, op=op)),
        )

    divisor = 1 if op == hvd.Sum else SIZE
    dense, *sparse = run(calls)
    assert dense == SIZE / divisor
    for result in sparse:
        assert_allclose(result[:, 0] * divisor, [SIZE] + [1] * SIZE + [0] * (8 - SIZE), rtol=1e-6)


def test_the_average_of_integer_slices_has_fractions():
    mean = hvd.allreduce(tf.IndexedSlices(tf.constant([1]), tf.constant([0])))
    assert_allclose(mean.values, [1 / SIZE] * SIZE)


@pytest.mark.parametrize("how", [{"op": hvd.Max}, {"op": hvd.Adasum}, {"prescale_factor": 2.0}])
def test_indexed_slices_refuse_other_reductions(how):
    with pytest.raises(NotImplementedError, match="IndexedSlices takes Sum or Average"):
        hvd.allreduce(tf.IndexedSlices(tf.ones([1]), tf.constant([0])), **how)


@every_mode
def test_allgather_of_uneven_rows(run):
    gathered = run(lambda: hvd.allgather(rows_of(RANK)))
    assert_array_equal(gathered, np.concatenate(list(map(rows_of, RANKS))))


@every_mode
def test_alltoall(run):
    def calls():
        even = hvd.alltoall(tf.range(SIZE) + 10 * RANK)
        return even, *hvd.alltoall(tf.fill([sum(RANKS)], RANK), list(RANKS))

    even, uneven, counts = run(calls)
    assert_array_equal(even, [RANK + 10 * rank for rank in RANKS])
    assert_array_equal(uneven, np.repeat(RANKS, RANK))
    assert_array_equal(counts, [RANK] * SIZE)


@every_mode
def test_reducescatter_gives_the_first_ranks_the_extra_rows(run):
    share = run(lambda: hvd.reducescatter(rows_of(RANK, SIZE + 1)))
    mean = np.mean([rows_of(rank, SIZE + 1) for rank in RANKS], axis=0)
    assert_allclose(share, np.array_split(mean, SIZE)[RANK])


def test_a_graph_knows_the_shapes():
    @tf.function(input_signature=[tf.TensorSpec([6, 5]), tf.TensorSpec(None)])
    def shapes(x, unknown):
        same = hvd.allreduce(x), hvd.broadcast(x, 0)
        rows = hvd.allgather(x), hvd.alltoall(x), hvd.reducescatter(x)
        return *same, *rows, hvd.allgather(unknown)

    found = [
        shape.rank and shape.as_list() for shape in shapes.get_concrete_function().output_shapes
    ]
    assert found == [[6, 5]] * 2 + [[None, 5]] * 3 + [None]


@every_mode
def test_process_set(run, ends):
    def calls():
        mine = tf.constant([RANK])
        return (
            hvd.allreduce(mine, op=hvd.Sum, process_set=ends)[0],
            hvd.broadcast(mine, SIZE - 1, process_set=ends)[0],
            tf.size(hvd.allgather(mine, process_set=ends)),
        )

    if ends.included():
        assert run(calls) == (sum(ends.ranks), SIZE - 1, ends.size())
    else:
        with pytest.raises(BAD_ARGUMENTS, match="is not a member"):
            run(calls)


@every_mode
def test_join(run):
    def train():
        if RANK == 0:
            return 1.0 * tf.ones([]), hvd.join()
        total = hvd.allreduce(1.0, op=hvd.Sum, name="joined") / (SIZE - 1)
        # A tf.function keeps the join last by itself.
        with tf.control_dependencies([] if run in (eager, traced) else [total]):
            return total, hvd.join()

    total, last = run(train)
    assert total == 1
    assert last != 0 and set(hvd.allgather_object(int(last))) == {last}


@every_mode
def test_layout_as_tensors(run, ends):
    def read():
        number = ends.process_set_id
        ranks = hvd.size_op(), hvd.rank_op(), hvd.local_size_op(), hvd.local_rank_op(name="local")
        sets = [hvd.process_set_included_op(each) for each in (0, number, 99)]
        return *ranks, hvd.size_op(number), *sets

    expected = (ends.size(), 1, ends.included(), hvd.PROCESS_SET_ERROR_UNKNOWN_SET)
    assert run(read) == (SIZE, RANK, SIZE, RANK, *expected)


def test_a_graph_reads_the_layout_when_it_runs():
    size = tf.function(lambda: hvd.size_op(1))
    for ranks in ([0], [1]):
        process_set = hvd.add_process_set(ranks)
        assert size() == 1
        hvd.remove_process_set(process_set)
        with pytest.raises(tf.errors.InvalidArgumentError, match="no process set has the id 1"):
            size()


@pytest.mark.parametrize("run", [eager, traced])
def test_broadcast_of_variables(run):
    first, second = tf.Variable([RANK, 1]), tf.Variable(RANK > 0)
    assert_array_equal(run(lambda: hvd.broadcast_([first], 1))[0], [1, 1])
    run(lambda: [hvd.broadcast_variables(iter([first, second]), 0, inplace=True), first][1])
    assert_array_equal(first, [1, 1])
    assert not second


def test_objects_need_no_graph():
    with session() as opened:
        opened.graph.finalize()
        assert hvd.broadcast_object({"rank": RANK}, 1, opened, "object") == {"rank": 1}
        assert hvd.broadcast_object_fn(1, opened)(RANK) == 1
        assert hvd.allgather_object(str(RANK), opened) == list(map(str, RANKS))


@every_mode
def test_a_mismatch_fails_that_call_alone(run):
    with pytest.raises(FAILURES, match=r'Mismatched.*weights".*2 on rank 1'):
        run(lambda: hvd.allreduce(tf.ones([2 if RANK == 1 else 3]), name="weights"))
    assert run(lambda: hvd.allreduce(1.0)) == 1


def test_an_eager_error_is_of_halays_class_too():
    with pytest.raises(hvd.HalayError, match=r"^Mismatched") as mismatch:
        hvd.allreduce(tf.ones([RANK]))
    assert mismatch.value.kind == "Mismatch"
    with pytest.raises(ValueError, match="splits") as refusal:
        hvd.alltoall([1.0], [-1] * SIZE)
    assert isinstance(refusal.value, tf.errors.InvalidArgumentError)
    assert hvd.allreduce(1.0) == 1


def test_a_scalar_of_unknown_shape_is_refused_as_it_runs():
    gather = tf.function(hvd.allgather, input_signature=[tf.TensorSpec(None)])
    with pytest.raises(tf.errors.InvalidArgumentError, match="a scalar has none"):
        gather(1.0)


def test_a_graph_does_not_take_a_new_set_for_the_one_it_was_made_with():
    first = hvd.add_process_set([0])
    alone = tf.function(lambda: hvd.allreduce(1.0, process_set=first)).get_concrete_function()
    hvd.remove_process_set(first)
    second = hvd.add_process_set([1])
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"not a member.*\[0\]"):
        alone()
    hvd.remove_process_set(second)


def test_a_graph_leaves_an_input_alone_that_it_needs_again():
    @tf.function
    def step(x):
        kept, spent = x + 1, x + 2
        return hvd.allreduce(kept, op=hvd.Sum) + kept, hvd.allreduce(spent, op=hvd.Sum)

    for count in (4, 1 << 16, 1 << 16):
        x = tf.zeros([count])
        for result, expected in zip([*step(x), x], [SIZE + 1, 2 * SIZE, 0]):
            assert_array_equal(result, expected)


@every_mode
@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: hvd.allreduce(["text"]), TypeError, "cannot take string"),
        (lambda: hvd.allgather(1.0), hvd.HalayError, "a scalar has none"),
        (lambda: hvd.reducescatter(1.0), ValueError, "a scalar has none"),
        (lambda: hvd.reducescatter([1.0], op=hvd.Max), hvd.HalayError, "takes Sum or Average"),
        (lambda: hvd.broadcast(1.0, SIZE), BAD_ARGUMENTS, "root_rank is"),
        (lambda: hvd.alltoall([1.0], [0.5] * SIZE), BAD_ARGUMENTS, "a count of rows"),
        (lambda: hvd.alltoall([1.0], [1] * SIZE), BAD_ARGUMENTS, "splits"),
    ],
)
def test_bad_arguments(run, call, error, text):
    with pytest.raises(error, match=text):
        run(call)
