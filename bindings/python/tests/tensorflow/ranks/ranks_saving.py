"""Graphs with calls, saved and loaded."""

import subprocess
import sys

import pytest
import tensorflow as tf
from modes import RANK, RANKS, SIZE
from numpy.testing import assert_array_equal

import halay.tensorflow as hvd

VERSION_1 = (
    '{"version": 1, "operation": "allreduce", "name": "step.0", "ranks": null, "op": 1, '
    '"scales": ["2.0", "1.0"], "root_rank": 0, "compression": null, "residuals": [], '
    '"has_splits": false, "refusals": 0, "is_eager": false, "thread": 0}'
)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    module, folder = tf.Module(), tmp_path_factory.mktemp("saved")
    how = {"input_signature": [tf.TensorSpec([None])], "autograph": False}
    total = tf.function(lambda x: hvd.allreduce(x, op=hvd.Sum), autograph=False)
    module.twice = tf.function(lambda x: total(total(x)), **how)
    module.rows = tf.function(lambda x: (hvd.allgather(x), hvd.size_op()), **how)
    tf.saved_model.save(module, folder)
    return folder


def test_a_loaded_graph_makes_its_calls_and_has_their_gradients(saved):
    loaded, x = tf.saved_model.load(saved), tf.constant([RANK + 1.0])
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = loaded.twice(x)
    assert (y, tape.gradient(y, x)) == (SIZE * (sum(RANKS) + SIZE), SIZE * SIZE)
    rows, size = loaded.rows(x)
    assert_array_equal(rows, [rank + 1 for rank in RANKS])
    assert size == SIZE


def test_a_job_of_another_size_loads_it(saved):
    program = (
        "import sys, tensorflow as tf, halay.tensorflow as hvd; hvd.init(); "
        "loaded = tf.saved_model.load(sys.argv[1]); "
        "print(float(loaded.twice([3.0])[0]), int(loaded.rows([3.0])[1]))"
    )
    if RANK == 0:
        command = ["halay", "run", "-np", "1", sys.executable, "-c", program, saved]
        assert subprocess.check_output(command, text=True).split()[-2:] == ["3.0", "1"]


def with_plan(plan):
    graph = tf.Graph()
    with graph.as_default():
        result = hvd.allreduce(1.0)
    definition = graph.as_graph_def()
    (node,) = (node for node in definition.node if node.op == "HalayCollective")
    node.attr["plan"].s = plan.encode()
    with tf.Graph().as_default(), tf.compat.v1.Session() as opened:
        return opened.run(tf.import_graph_def(definition, return_elements=[result.name], name=""))


def test_a_plan_of_version_1_runs():
    assert with_plan(VERSION_1) == [2 * SIZE]


@pytest.mark.parametrize(
    ("plan", "text"),
    [
        ('{"version": 99}', "has version 99.*upgrade it"),
        (VERSION_1[:-9], "is damaged"),
        (VERSION_1.replace("allreduce", "allsorts"), 'no collective "allsorts"'),
    ],
)
def test_a_plan_that_cannot_be_read_is_refused(plan, text):
    with pytest.raises(tf.errors.InvalidArgumentError, match=text):
        with_plan(plan)
