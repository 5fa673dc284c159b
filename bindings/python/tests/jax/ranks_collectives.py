"""Every rank of one job runs these, in the same order."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import halay.jax as hvd
import halay.numpy

hvd.init()
RANK, SIZE = hvd.rank(), hvd.size()
RANKS = range(SIZE)
assert SIZE > 2, "run these tests under halay run -np 4"

every_mode = pytest.mark.parametrize(
    "wrap", [lambda function: function, jax.jit], ids=["eager", "jit"]
)


def rows_of(rank, count=SIZE):
    return np.arange(2.0 * count, dtype=np.float32).reshape(-1, 2) + 100 * rank


ALL = np.stack([rows_of(rank) for rank in RANKS])
UNEVEN = np.stack([rows_of(rank, SIZE + 1) for rank in RANKS])
# Each collective, its inputs on all ranks, and its results on all ranks from those.
COLLECTIVES = {
    "average": (hvd.allreduce, ALL, lambda xs: [xs.mean(0)] * SIZE),
    "scaled sum": (
        lambda x: hvd.allreduce(x, op=hvd.Sum, prescale_factor=2.0, name="scaled"),
        ALL,
        lambda xs: [2 * xs.sum(0)] * SIZE,
    ),
    "broadcast": (lambda x: hvd.broadcast(x, 1), ALL, lambda xs: [xs[1]] * SIZE),
    "allgather": (hvd.allgather, ALL, lambda xs: [jnp.concatenate(xs)] * SIZE),
    "alltoall": (hvd.alltoall, ALL, lambda xs: list(xs.swapaxes(0, 1))),
    "reducescatter": (
        lambda x: hvd.reducescatter(x, postscale_factor=3.0),
        UNEVEN,
        lambda xs: jnp.array_split(3 * xs.mean(0), SIZE),
    ),
}
each_collective = pytest.mark.parametrize(
    ("collective", "inputs", "alone"), COLLECTIVES.values(), ids=COLLECTIVES
)


@every_mode
@each_collective
def test_values(wrap, collective, inputs, alone):
    assert_allclose(wrap(collective)(inputs[RANK]), alone(inputs)[RANK])


@each_collective
def test_the_gradient_is_that_of_the_sum_of_all_losses(collective, inputs, alone):
    def loss(result, rank):
        return jnp.sum(jnp.sin(result / 100) * (rank + 1))

    expected = jax.grad(lambda xs: sum(map(loss, alone(xs), RANKS)))(jnp.asarray(inputs))
    found = jax.jit(jax.grad(lambda x: loss(collective(x), RANK)))(inputs[RANK])
    assert_allclose(found, expected[RANK], rtol=1e-4, atol=1e-6)


@each_collective
def test_vmap_over_an_axis_that_differs_between_ranks(collective, inputs, alone):
    axis = RANK % 3
    batch = np.stack([inputs[RANK], -inputs[RANK]], axis)
    found = jax.jit(jax.vmap(collective, axis))(batch)
    assert_allclose(found, np.stack([alone(inputs)[RANK], alone(-inputs)[RANK]]))


@every_mode
def test_a_pytree_keeps_its_structure_and_types(wrap):
    types = ["int8", "uint16", "int32", "float16", "bfloat16", "float32", "bool"]
    tree = {"typed": [jnp.ones(3, each) for each in types], "odd": (1.0, jnp.zeros((0, 2)), None)}
    found = wrap(lambda tree: hvd.allreduce(tree, op=hvd.Sum))(tree)
    assert jax.tree.structure(found) == jax.tree.structure(tree)
    for total, dtype in zip(found["typed"], types):
        assert total.dtype == dtype and (total == jnp.array(SIZE).astype(dtype)).all()
    assert (found["odd"][0], found["odd"][1].shape) == (SIZE, (0, 2))
    assert hvd.allreduce({}) == {} and hvd.allgather([]) == []


def test_a_pytree_is_one_call():
    leaves = [np.full(count, RANK, np.float32) for count in range(1, 9)]
    sums = (hvd if RANK else halay.numpy).grouped_allreduce(leaves, op=hvd.Sum, name="tree")
    assert_array_equal(np.concatenate(sums), sum(RANKS))


def test_independent_calls_keep_their_order_however_long_their_inputs_take():
    @jax.jit
    def step(values, delays):
        ready = [
            jax.lax.fori_loop(0, delay, lambda _, x: jnp.abs(x), value)
            for value, delay in zip(values, delays)
        ]
        return [hvd.allreduce(each, op=hvd.Sum) for each in ready]

    values = [jnp.full(1 << 12, float(number)) for number in range(12)]
    delays = np.random.default_rng(RANK).permutation(12) * 20
    for sums in [step(values, delays) for _ in range(5)]:
        assert [float(each[0]) for each in sums] == [number * SIZE for number in range(12)]


def test_a_call_is_made_though_one_rank_drops_its_result():
    @jax.jit
    def step(x):
        first = hvd.allreduce(x, op=hvd.Sum)
        return hvd.allreduce(10 * x, op=hvd.Sum) + (first if RANK else 0)

    assert step(1.0) == SIZE * (11 if RANK else 10)


def test_loops_branches_remat_and_a_second_derivative():
    def cube(x):
        def step(total, flag):
            mean = jax.lax.cond(flag, hvd.allreduce, lambda x: x, x)
            return total * jax.checkpoint(hvd.allreduce)(mean), None

        return jax.lax.scan(step, 1.0, jnp.array([True, False, True]))[0]

    assert jax.jit(cube)(2.0) == 8
    assert (jax.grad(cube)(2.0), jax.grad(jax.grad(cube))(2.0)) == (12, 12)
    assert jax.jvp(hvd.allreduce, (1.0,), (float(RANK),))[1] == np.mean(RANKS)


def test_rows_may_be_uneven_outside_jit():
    expected = np.concatenate([rows_of(rank, rank) for rank in RANKS])
    assert_array_equal(hvd.allgather(rows_of(RANK, RANK)), expected)
    rows, counts = hvd.alltoall(jnp.full(sum(RANKS), RANK), list(RANKS))
    assert_array_equal(rows, np.repeat(RANKS, RANK))
    assert_array_equal(counts, [RANK] * SIZE)


def test_a_process_set():
    ends = hvd.add_process_set([0, SIZE - 1])
    if ends.included():
        call = jax.jit(lambda x: hvd.broadcast(hvd.allgather(x, None, ends), SIZE - 1, None, ends))
        assert_array_equal(call(jnp.array([RANK])), ends.ranks)
    else:
        with pytest.raises(ValueError, match="is not a member"):
            hvd.allreduce(1.0, process_set=ends)
    hvd.remove_process_set(ends)


def test_compression_handles_and_join():
    assert hvd.allreduce(1.0001, compression=hvd.Compression.fp16) == 1
    handle = hvd.allreduce_async(RANK, op=hvd.Max)
    assert hvd.synchronize(handle) == SIZE - 1
    hvd.barrier()
    if RANK:
        assert hvd.allreduce(1, op=hvd.Sum) == SIZE - 1
    assert hvd.join() != 0


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: hvd.allreduce(1j), TypeError, "cannot take complex"),
        (lambda: hvd.allreduce(jax.random.key(0)), TypeError, "cannot take key"),
        (lambda: hvd.allgather(1.0), hvd.HalayError, "a scalar has none"),
        (lambda: hvd.broadcast(1.0, SIZE), ValueError, "root_rank is"),
        (lambda: hvd.alltoall(jnp.ones(SIZE + 1)), ValueError, "evenly"),
        (lambda: hvd.alltoall(jnp.ones(1), [1] * SIZE), ValueError, "deal at most"),
        (jax.jit(lambda: hvd.alltoall(ALL, [1] * SIZE)), ValueError, "outside jit"),
        (
            lambda: jax.grad(lambda x: hvd.allreduce(x, op=hvd.Max))(1.0),
            NotImplementedError,
            "only a sum or an average",
        ),
    ],
)
def test_bad_arguments(call, error, text):
    with pytest.raises(error, match=text):
        call()


def test_a_model_matches_one_process_with_the_combined_batch():
    random = np.random.default_rng(0)
    start = {"hidden": random.normal(size=(5, 8)), "out": random.normal(size=(8, 1))}
    images, labels = random.normal(size=(20, 4 * SIZE, 5)), random.normal(size=(20, 4 * SIZE, 1))

    def train(rows, mean):
        def loss(weights, x, y):
            hidden = x @ weights["hidden"]
            # As in batch normalization, the ranks' rows meet within the model too.
            return jnp.mean((jnp.tanh(hidden - mean(hidden.mean(0))) @ weights["out"] - y) ** 2)

        @jax.jit
        def step(weights, x, y):
            gradients = mean(jax.grad(loss)(weights, x, y))
            return jax.tree.map(lambda weight, slope: weight - 0.1 * slope, weights, gradients)

        weights = start
        for x, y in zip(images, labels):
            weights = step(weights, x[rows], y[rows])
        return weights

    found, alone = train(slice(RANK, None, SIZE), hvd.allreduce), train(slice(None), lambda x: x)
    for name in start:
        assert np.abs(alone[name] - start[name]).max() > 0.1
        assert_allclose(found[name], alone[name], atol=1e-5)


def test_a_mismatch_is_an_error_that_names_the_ranks():
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"Mismatched calls.*2 on rank 1"):
        hvd.allreduce(jnp.ones(2 if RANK == 1 else 3)).block_until_ready()
