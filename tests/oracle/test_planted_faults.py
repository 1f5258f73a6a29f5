import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from planting import judged, swapped_for
from random_graphs import FAULTS, random_graph

SMALLEST = {torch.float64: -7, torch.float32: -3}
seeded = settings(max_examples=60, deadline=None, derandomize=True, database=None)
seeds = st.integers(0, 10_000)


@seeded
@given(seeds, st.sampled_from([torch.float64, torch.float32, torch.float16, torch.bfloat16]))
def test_a_rewritten_graph_raises_no_alarm(seed, dtype):
    args, make = random_graph(seed, dtype)
    cell = judged(make(), args, swapped_for(make(rewritten=True)))
    assert cell.verdict == "ok", cell.detail


@seeded
@given(seeds, st.sampled_from(list(SMALLEST)), st.sampled_from(list(FAULTS)), st.floats(0, 1))
def test_a_planted_fault_is_caught(seed, dtype, kind, smallness):
    args, make = random_graph(seed, dtype)
    error = 10 ** (SMALLEST[dtype] * smallness)
    faulty = make(rewritten=True, fault=lambda gradient: FAULTS[kind](gradient, error))
    assert judged(make(), args, swapped_for(faulty)).verdict == "wrong"
