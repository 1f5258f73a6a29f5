import math

import pytest
import torch
from torch.nn import functional

from gradgauge.oracle.allowance import TensorComparison
from planting import judged, leaf, swapped_for, tampering


def network(x, w):
    return functional.layer_norm(torch.tanh(x @ w), (16,)).softmax(-1)


@pytest.mark.parametrize(
    ("dtype", "error"),
    [
        (torch.float64, 1e-7),
        (torch.float32, 1e-3),
        (torch.float16, 0.03),
        (torch.bfloat16, 0.2),
        (torch.complex64, 1e-3),
    ],
)
def test_a_small_relative_error_is_caught(dtype, error):
    fn = (lambda x, w: torch.tanh(x @ w)) if dtype.is_complex else network
    args = leaf(8, 16, dtype=dtype), leaf(16, 16, dtype=dtype, scale=0.2)
    assert judged(fn, args, tampering(lambda g: g * (1 + error))).verdict == "wrong"
    assert judged(fn, args, tampering(lambda g: g)).verdict == "ok"


def test_a_wrong_small_tensor_shows_beside_a_huge_one():
    cell = judged(
        lambda big, small: big * 1e12 + small * 1e-12, (leaf(9), leaf(9)), tampering(lambda g: g * 1.001, 1)
    )
    assert cell.verdict == "wrong"
    assert "gradient for small" in cell.detail


def test_a_wrong_small_element_shows_beside_huge_ones():
    scales = torch.logspace(-6, 6, 5)
    fault = tampering(lambda g: g * torch.tensor([1, 1, 1.001, 1, 1]))
    assert judged(lambda x: x * scales, (leaf(5),), fault).verdict == "wrong"


def test_one_wrong_element_in_a_million_is_found_and_located():
    def spoil(gradient):
        gradient[123, 456] *= 1.001
        return gradient

    cell = judged(torch.exp, (leaf(1000, 1000),), tampering(spoil))
    assert cell.verdict == "wrong"
    assert "at [123, 456]" in cell.detail
    assert "1 of 1,000,000" in cell.detail


def test_right_values_in_the_wrong_order_are_wrong():
    assert judged(lambda x: x * 2, (leaf(4, 4),), tampering(lambda g: g.T)).verdict == "wrong"


def test_a_float64_gradient_that_passed_through_float32_is_wrong():
    cell = judged(torch.sin, (leaf(50, dtype=torch.float64),), tampering(lambda g: g.float().double()))
    assert cell.verdict == "wrong"


def test_a_case_that_reads_its_dtype_does_not_widen_the_allowance():
    def fn(x):
        return x * (2 if x.dtype == torch.float32 else 3)

    assert judged(fn, (leaf(6),), tampering(lambda g: g * 0.99)).verdict == "wrong"


@pytest.mark.parametrize("shuffled", [True, False])
def test_another_order_of_a_cancelling_sum_passes(shuffled):
    big = torch.rand(2000) * 1e6
    terms = torch.cat([big, -big, torch.ones(5)])
    terms = terms[torch.randperm(len(terms))] if shuffled else terms

    def in_lanes(gain, terms):
        return gain * sum(terms[:4000].view(-1, 8).unbind()).sum() + gain * terms[4000:].sum()

    assert (
        judged(
            lambda gain, terms: (gain * terms).sum(),
            (leaf(1), terms),
            swapped_for(lambda *a: in_lanes(*a).sum()),
        ).verdict
        == "ok"
    )


def test_noise_around_a_true_zero_passes_and_so_does_none():
    x = torch.randn(6, 9)

    def by_hand(shift):
        weights = (x + shift).exp()
        return weights / weights.sum(-1, keepdim=True)

    def beside_a_judged_one(fn):
        return lambda shift, w: (fn(shift), w.sin())

    case = beside_a_judged_one(lambda shift: (x + shift).softmax(-1))
    for other in (by_hand, lambda shift: x.softmax(-1).requires_grad_()):
        assert judged(case, (leaf(6, 1), leaf(2)), swapped_for(beside_a_judged_one(other))).verdict == "ok"


@pytest.mark.parametrize("scale", [1e-18, 1e18])
def test_extreme_scales_are_judged_like_any_other(scale):
    x = leaf(20, scale=scale)
    assert judged(lambda x: x * x / 3, (x,), swapped_for(lambda x: (x / 3) * x)).verdict == "ok"
    assert judged(lambda x: x * x / 3, (x,), tampering(lambda g: g * 1.001)).verdict == "wrong"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_computing_in_higher_precision_passes(dtype):
    args = leaf(8, 16, dtype=dtype), leaf(16, 16, dtype=dtype)
    assert (
        judged(network, args, swapped_for(lambda x, w: network(x.double(), w.double()).to(dtype))).verdict
        == "ok"
    )


def test_a_float64_result_of_float32_work_gets_float32_rounding():
    cell = judged(
        lambda x: (x * 3 / 7).sin().double(), (leaf(40),), swapped_for(lambda x: (x / 7 * 3).sin().double())
    )
    assert cell.verdict == "ok"


def test_a_result_that_cancels_exactly_in_eager_alone_is_no_fault():
    def normalised_twice(rows):
        for _ in range(2):
            rows = functional.batch_norm(rows, None, None, training=True)
        return rows

    def verdict(row, offset):
        dense = swapped_for(lambda row: normalised_twice(row.repeat(4, 1)) + offset)
        return judged(lambda row: normalised_twice(row.expand(4, 4)), (row,), dense).verdict

    rows = [leaf(4) for _ in range(8)]
    assert {verdict(row, 0) for row in rows} == {"inconclusive"}
    assert verdict(rows[0], 1e-6) == "wrong"


@pytest.mark.parametrize(("leak", "verdict"), [(0, "inconclusive"), (1e-3, "wrong")])
def test_terms_that_cancel_under_any_rounding_leave_room_for_another_order(leak, verdict):
    w = torch.randn(4, 4)
    reordered = swapped_for(lambda x: x * w / 3 * 3 - x * w + leak * (x - x.detach()))
    assert judged(lambda x: x * w - x * w, (leaf(4, 4),), reordered).verdict == verdict


@pytest.fixture(params=["native_batch_norm", "cudnn_batch_norm"])
def batch_norm(request):
    """cuDNN's op gets the CPU's kernel."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(
            "cudnn_batch_norm", lambda *args: (*torch.native_batch_norm(*args), torch.empty(0)), "CPU"
        )
        yield getattr(torch, request.param)


@pytest.mark.parametrize(("offset", "verdict"), [(0, "ok"), (1e-2, "wrong")])
def test_a_constant_leaves_room_for_the_rounding_of_its_mean(batch_norm, offset, verdict):
    rows = torch.tensor([1.0, 2.0, -4.0, 0.5]).expand(4, 4)

    def normalised(w):
        return batch_norm(rows, torch.ones(4), None, None, None, True, 0.1, 1e-5)[0], w * 2

    def with_a_rounded_mean(w):
        return (rows - rows * (1 + torch.finfo().eps)) * 1e-5**-0.5 + offset, w * 2

    assert judged(normalised, (leaf(4),), swapped_for(with_a_rounded_mean)).verdict == verdict


@pytest.mark.parametrize(("leak", "verdict"), [(0, "ok"), (1e-3, "wrong")])
def test_values_that_are_not_finite_give_cancelled_terms_no_size(leak, verdict):
    w, edge = torch.randn(4, 4), torch.tensor([0, 0, math.inf, math.nan])
    reordered = swapped_for(lambda x: (x.detach() * w / 3 * 3 - x.detach() * w + leak + edge, x * 2))
    found = judged(lambda x: (x.detach() * w - x.detach() * w + edge, x * 2), (leaf(4, 4),), reordered)
    assert found.verdict == verdict


@pytest.mark.parametrize(("steps", "is_allowed"), [(1, True), (3, False)])
def test_a_value_cast_up_from_half_precision_may_lie_one_step_of_it_away(steps, is_allowed):
    eager = (torch.randn(3072) / 100).half().float().index_fill(0, torch.tensor(0), 0.5546875)
    got = eager.index_fill(0, torch.tensor(0), 0.5546875 - steps * 2**-11)
    comparison = TensorComparison(eager, got, is_gradient=True, autocast=torch.float16)
    assert (comparison.excess().ratio <= 1) == is_allowed
