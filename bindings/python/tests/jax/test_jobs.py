"""Whole jobs. $EXAMPLES is the examples' folder, and $FASHION_MNIST their data."""

import os
import re

import pytest

from jobs import launch, launch_code

ELASTIC = """
    import os, signal
    import jax, jax.numpy as jnp
    import halay.jax as hvd

    hvd.init()
    state = hvd.elastic.ObjectState(step=0, rows=jnp.zeros(()))
    count_rows = jax.jit(lambda rows: rows + hvd.allgather(jnp.ones(1)).sum())

    @hvd.elastic.run
    def train(state):
        while state.step < 5:
            if (hvd.rank(), hvd.size(), state.step) == (0, 3, 2):
                os.kill(os.getpid(), signal.SIGKILL)
            state.step, state.rows = state.step + 1, count_rows(state.rows)
            state.commit()

    train(state)
    print("rows", int(state.rows))
"""


def test_training_goes_on_when_a_rank_is_killed():
    output = launch_code(3, ELASTIC, flags=["--min-np", "2", "-H", "localhost:3"]).stdout
    # The rank may die before the others have ended the second step.
    assert re.findall(r"rows (\d+)", output) in (["12"] * 2, ["11"] * 2)


def test_a_rank_that_exits_lets_its_calls_end():
    code = """
        import jax, halay.jax as hvd

        hvd.init()
        many = jax.jit(lambda x: jax.lax.fori_loop(0, 2000, lambda _, x: hvd.allreduce(x), x))
        result = many(jax.numpy.ones(1 << 12))
        if hvd.rank() == 1:
            print("mean", result[0])
    """
    assert "mean 1.0" in launch_code(2, code).stdout


def test_uneven_rows_within_jit_are_an_error():
    code = """
        import jax, halay.jax as hvd

        hvd.init()
        print(jax.jit(hvd.allgather)(jax.numpy.ones(hvd.rank() + 1)))
    """
    assert "within jit, give all ranks as many rows" in launch_code(2, code, status=1).stderr


def test_calls_of_different_threads_are_not_taken_for_each_other():
    code = """
        from concurrent.futures import ThreadPoolExecutor
        import jax, halay.jax as hvd

        def train():
            return jax.jit(lambda: hvd.allreduce(1.0))().block_until_ready()

        def evaluate():
            return jax.jit(lambda: hvd.allreduce(100.0))().block_until_ready()

        hvd.init()
        print(ThreadPoolExecutor().submit([train, evaluate][hvd.rank()]).result())
    """
    assert "made this call in different threads" in launch_code(2, code, status=1).stderr


def test_the_example_matches_one_process():
    def train(ranks):
        flags = ["--data", os.environ["FASHION_MNIST"], "--batch", 500 // ranks, "--steps", 120]
        output = launch(ranks, f"{os.environ['EXAMPLES']}/jax_mnist.py", *flags).stdout
        return list(map(float, re.search(r"loss (\S+), accuracy (\S+)%", output).groups()))

    alone = train(1)
    assert alone[1] > 75 and train(2) == pytest.approx(alone, rel=1e-3)
