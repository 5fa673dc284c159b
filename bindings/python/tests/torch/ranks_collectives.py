"""The collectives of halay.torch, on 3 ranks."""

import inspect
import json

import pytest
import torch
from replicas import RANK, RANKS, SIZE, TOTAL, assert_values, mine, noise, process_set
from torch.testing import assert_close

import halay.torch as hvd

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
NUMBERS = [*FLOATS, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]

SCALES, SET = "prescale_factor postscale_factor", "process_set"
SIGNATURES = {
    "allreduce": f"tensor average name compression op {SCALES} {SET}",
    "allreduce_": f"tensor average name op {SCALES} {SET}",
    "allreduce_async allreduce_async_": f"tensor average name op {SCALES} {SET} compression",
    "grouped_allreduce": f"tensors average name compression op {SCALES} {SET}",
    "grouped_allreduce_": f"tensors average name op {SCALES} {SET}",
    "grouped_allreduce_async grouped_allreduce_async_": (
        f"tensors average name op {SCALES} {SET} compression"
    ),
    "sparse_allreduce_async": f"tensor name op {SET}",
    "allgather allgather_async": f"tensor name {SET}",
    "grouped_allgather grouped_allgather_async": f"tensors name {SET}",
    "broadcast broadcast_ broadcast_async broadcast_async_": f"tensor root_rank name {SET}",
    "alltoall alltoall_async": f"tensor splits name {SET}",
    "reducescatter": f"tensor name compression op {SET} {SCALES}",
    "reducescatter_async": f"tensor name op {SET} {SCALES}",
    "grouped_reducescatter": f"tensors name compression op {SET} {SCALES}",
    "grouped_reducescatter_async": f"tensors name op {SET} {SCALES}",
    "poll synchronize": "handle",
    "barrier": SET,
    "join": "device",
    "broadcast_parameters": f"params root_rank {SET}",
    "broadcast_optimizer_state": f"optimizer root_rank model {SET}",
    "broadcast_object": f"obj root_rank name {SET}",
    "allgather_object": f"obj name {SET}",
    "DistributedOptimizer": (
        "optimizer named_parameters compression backward_passes_per_step op "
        f"gradient_predivide_factor num_groups groups sparse_as_dense {SET}"
    ),
    "SyncBatchNorm": "num_features eps momentum affine track_running_stats",
}


def test_arguments_have_horovods_names_and_order():
    for names, expected in SIGNATURES.items():
        for name in names.split():
            assert " ".join(inspect.signature(getattr(hvd, name)).parameters) == expected, name


@pytest.mark.parametrize("dtype", NUMBERS)
def test_allreduce_has_every_op_for_every_type(dtype):
    tensor = mine(2, 3, dtype=dtype)
    for op, expected in {None: 2, hvd.Sum: 6, hvd.Min: 1, hvd.Max: 3, hvd.Product: 6}.items():
        assert_close(hvd.allreduce(tensor, op=op), torch.full((2, 3), expected, dtype=dtype))
    assert_values(tensor, RANK + 1)


@pytest.mark.parametrize("dtype", [*NUMBERS, torch.bool])
def test_data_of_every_type_moves(dtype):
    rows = [torch.tensor([[rank, 0], [1, rank]]).to(dtype) for rank in RANKS]
    assert_close(hvd.allgather(rows[RANK]), torch.cat(rows))
    assert_close(hvd.broadcast(rows[RANK], 2), rows[2])
    assert_close(hvd.alltoall(torch.cat(rows)), torch.cat([rows[RANK]] * SIZE))


def test_a_sum_of_bools_is_whether_any_is_true():
    flags = torch.tensor([RANK == 1, True, False])
    assert hvd.allreduce(flags, op=hvd.Sum).tolist() == [True, True, False]
    assert hvd.allreduce(flags, op=hvd.Min).tolist() == [False, True, False]


def test_forms_in_place_return_their_own_tensor():
    tensors = [mine(2) for _ in range(8)]
    results = [
        hvd.allreduce_(tensors[0]),
        hvd.synchronize(hvd.allreduce_async_(tensors[1])),
        *hvd.grouped_allreduce_(tensors[2:4]),
        *hvd.synchronize(hvd.grouped_allreduce_async_(tensors[4:6])),
        hvd.broadcast_(tensors[6], 1),
        hvd.synchronize(hvd.broadcast_async_(tensors[7], 1)),
    ]
    assert list(map(id, results)) == list(map(id, tensors))
    assert_values(torch.stack(tensors), 2)


def test_other_asynchronous_forms_leave_their_input():
    tensor = mine(SIZE)
    gathered = torch.arange(1.0, SIZE + 1).repeat_interleave(SIZE)
    mean, share = torch.full((SIZE,), 2.0), torch.tensor([2.0])
    calls = [
        (hvd.allreduce_async(tensor), mean),
        (hvd.grouped_allreduce_async([tensor, tensor.int()]), [mean, mean.int()]),
        (hvd.broadcast_async(tensor, 1), mean),
        (hvd.allgather_async(tensor), gathered),
        (hvd.grouped_allgather_async([tensor, tensor.int()]), [gathered, gathered.int()]),
        (hvd.reducescatter_async(tensor), share),
        (hvd.grouped_reducescatter_async([tensor, tensor]), [share, share]),
        (hvd.alltoall_async(tensor), (gathered[::SIZE], torch.ones(SIZE, dtype=torch.int32))),
    ]
    for handle, expected in calls:
        assert isinstance(handle, int)
        assert_close(hvd.synchronize(handle), expected)
    assert_values(tensor, RANK + 1)


def test_a_handle_can_be_polled_and_is_spent_once():
    handle = hvd.allreduce_async(mine(1), name="late") if RANK == 0 else None
    assert RANK != 0 or hvd.poll(handle) is False
    assert hvd.barrier() is None
    handle = handle or hvd.allreduce_async(mine(1), name="late")
    while not hvd.poll(handle):
        pass
    assert_values(hvd.synchronize(handle), 2)
    assert hvd.synchronize(handle) is None
    assert hvd.synchronize(-5) is None


def test_names_match_in_any_order_and_within_one_operation():
    order = [(RANK + shift) % SIZE for shift in RANKS]
    sums = {n: hvd.allreduce_async(mine(1) * n, name=str(n), op=hvd.Sum) for n in order}
    assert_values(hvd.broadcast(mine(1), 0, name="0"), 1)
    assert [hvd.synchronize(sums[n]).item() for n in RANKS] == [TOTAL * n for n in RANKS]


def test_average_is_the_old_way_to_say_op():
    for average, expected in ((True, 2), (False, TOTAL)):
        with pytest.warns(DeprecationWarning):
            assert_values(hvd.allreduce(mine(1), average), expected)


def test_scale_factors_apply_before_and_after():
    scales = {"op": hvd.Sum, "prescale_factor": 0.5, "postscale_factor": 10}
    assert_values(hvd.allreduce(mine(1), **scales), 30)
    assert_values(hvd.reducescatter(mine(SIZE), **scales), 30)
    assert_values(hvd.allreduce(mine(1, dtype=torch.int32), **scales), 20)


def test_scaling_gives_the_bits_of_pytorchs_product():
    tensor = noise(0, 1000).float()
    assert torch.equal(hvd.allreduce(tensor, op=hvd.Max, prescale_factor=0.3), tensor * 0.3)


def test_an_average_of_integers_truncates_toward_zero():
    assert hvd.allreduce(torch.tensor([-5, 5]) * (RANK == 0)).tolist() == [-1, 1]


@pytest.mark.parametrize("shape", [(), (0,), (0, 3), (1, 1, 1)])
def test_scalars_and_empty_tensors(shape):
    assert_close(hvd.allreduce(mine(*shape)), torch.full(shape, 2.0))
    assert_close(hvd.broadcast(mine(*shape), 1), torch.full(shape, 2.0))


@pytest.mark.parametrize(
    "view",
    [
        lambda t: t.transpose(0, 3),
        lambda t: t[:, ::2],
        lambda t: t[1:],
        lambda t: t[:1, :, 1:2].transpose(0, 2),
        lambda t: t.contiguous(memory_format=torch.channels_last),
        lambda t: torch.complex(t, t).conj().imag[:1, :1, :1, :1],
    ],
)
def test_tensors_of_any_layout(view):
    views = [view(noise(rank, 2, 3, 4, 5)) for rank in RANKS]
    assert_close(hvd.allgather(views[RANK]), torch.cat(views))
    total = sum(views)
    assert_close(hvd.allreduce(views[RANK], op=hvd.Sum), total)
    assert hvd.allreduce_(views[RANK], op=hvd.Sum) is views[RANK]
    assert_close(views[RANK], total)


@pytest.mark.parametrize("shape", [(), (0, 2), (100, 100)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_shared_buffers_start_as_zeros_and_are_reduced(shape, dtype):
    shared = hvd.alloc(shape, dtype)
    assert_close(shared, torch.zeros(shape, dtype=dtype))
    assert_values(hvd.allreduce_(shared.add_(RANK + 1)), 2)


def test_a_call_in_place_on_a_slice_spares_the_rest():
    whole = mine(2, 2)
    hvd.broadcast_(whole[:, 0], 2)
    assert whole.tolist() == [[3, RANK + 1]] * 2


def test_allgather_takes_any_number_of_rows():
    parts = [noise(rank, 2 * rank, 3) for rank in RANKS]
    assert_close(hvd.allgather(parts[RANK]), torch.cat(parts))
    assert_close(hvd.grouped_allgather([parts[RANK]] * 2), [torch.cat(parts)] * 2)


@pytest.mark.parametrize("form", [list, lambda splits: torch.tensor(splits, dtype=torch.int32)])
def test_alltoall_deals_by_splits_which_may_leave_rows_over(form):
    rows, counts = hvd.alltoall(100 * RANK + torch.arange(9), form([RANK, 1, 2]))
    expected = {0: [100, 200, 201], 1: [0, 101, 202], 2: [1, 2, 102, 103, 203, 204]}[RANK]
    assert rows.tolist() == expected
    assert_close(counts, torch.tensor([[0, 1, 2], [1] * 3, [2] * 3][RANK], dtype=torch.int32))


@pytest.mark.parametrize("rows", [10, 2])
def test_reducescatter_gives_the_first_ranks_the_extra_rows(rows):
    total = sum(noise(rank, rows, 2) for rank in RANKS)
    share, tensor = total.tensor_split(SIZE)[RANK], noise(RANK, rows, 2)
    assert_close(hvd.reducescatter(tensor), share / SIZE)
    assert_close(hvd.grouped_reducescatter([tensor], op=hvd.Sum), [share])


def test_compression_sums_floats_in_16_bits_and_spares_integers():
    fp16 = hvd.Compression.fp16
    fine = torch.tensor([1 + 2**-20], dtype=torch.float64)
    assert hvd.allreduce(fine, compression=fp16).tolist() == [1.0]
    assert hvd.allreduce(fine, compression=fp16).dtype == torch.float64
    assert hvd.allreduce(torch.tensor([100_001]), compression=fp16).tolist() == [100_001]
    assert hvd.Compression.none.decompress(*hvd.Compression.none.compress(fine)) is fine


@pytest.mark.parametrize(("op", "divisor"), [(hvd.Sum, 1), (hvd.Average, SIZE)])
def test_sparse_allreduce_gathers_the_entries(op, divisor):
    dense = [noise(rank, 4, 3).relu() * rank for rank in RANKS]
    result = hvd.sparse_allreduce_async(dense[RANK].to_sparse(), "sparse", op)()
    assert not result.is_coalesced()
    assert result._nnz() == sum(map(torch.count_nonzero, dense))
    assert_close(result.to_dense(), sum(dense) / divisor)


def test_adasum_keeps_equal_tensors_and_adds_orthogonal_ones():
    equal, orthogonal = noise(0, 5), torch.eye(SIZE, dtype=torch.float64)[RANK]
    results = hvd.grouped_allreduce([equal, orthogonal, equal * 0], op=hvd.Adasum)
    assert_close(results, [equal, torch.ones_like(orthogonal), equal * 0])


def test_adasum_of_two_follows_its_formula():
    a, b = noise(0, 5), noise(2, 5)
    with process_set([0, 2]) as pair:
        if pair.included():
            expected = (1 - a @ b / (2 * a @ a)) * a + (1 - a @ b / (2 * b @ b)) * b
            assert_close(hvd.allreduce(noise(RANK, 5), op=hvd.Adasum, process_set=pair), expected)


def test_a_process_sets_root_is_a_global_rank():
    with process_set([1, 2]) as pair:
        if pair.included():
            assert_values(hvd.broadcast(mine(1), 2, process_set=pair), 3)
            assert_values(hvd.allreduce(mine(1), process_set=pair), 2.5)
            assert hvd.allgather(mine(1), process_set=pair).tolist() == [2, 3]
            assert hvd.broadcast_object(RANK, 2, process_set=pair) == 2
            hvd.barrier(pair)


def test_objects_travel_whatever_the_other_ranks_pass():
    assert hvd.broadcast_object((lambda x: x + 1) if RANK == 0 else None)(1) == 2
    assert_close(hvd.allgather_object(mine(1)), [torch.tensor([rank + 1.0]) for rank in RANKS])


def test_a_joined_rank_adds_nothing_and_the_last_is_returned():
    if RANK == 1:
        assert_values(hvd.allreduce(torch.tensor([6.0])), 6 / SIZE)
        assert_values(hvd.allreduce(torch.tensor([6.0]), op=hvd.Min), 6)
    assert hvd.join() == 1
    assert_values(hvd.allreduce(mine(1)), 2)


def test_the_timeline_names_each_call_after_its_operation(tmp_path):
    hvd.start_timeline(tmp_path / "trace.json", mark_cycles=True)
    hvd.allreduce(mine(1), name="traced")
    hvd.stop_timeline()
    if RANK == 0:
        assert "allreduce.traced" in json.dumps(json.loads((tmp_path / "trace.json").read_text()))
