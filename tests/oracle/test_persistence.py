"""A network large enough that rounding flips some of its ReLUs."""

import pytest
import torch
from torch.nn import functional

from planting import judged, leaf, swapped_for, tampering


def network(first, rest, x, linear=functional.linear):
    for weight in (first, *rest):
        x = linear(x, weight).relu()
    return x


def in_halves(x, weight):
    return sum(a @ b.T for a, b in zip(x.chunk(2, -1), weight.chunk(2, -1), strict=True))


def arguments(seed):
    torch.manual_seed(seed)
    return leaf(128, 128, scale=0.125), torch.randn(12, 128, 128) / 8, torch.randn(1024, 128)


def test_a_small_fault_upstream_of_flips_is_caught():
    cell = judged(network, arguments(0), tampering(lambda g: g * 1.001), "state")
    assert cell.verdict == "wrong"
    assert "slightly moved values, the gradient for first is off by 0.1%" in cell.detail


@pytest.mark.parametrize("seed", range(3))
def test_flips_alone_raise_no_alarm(seed):
    cell = judged(network, arguments(seed), swapped_for(lambda *args: network(*args, linear=in_halves)))
    assert cell.verdict == "ok", cell.detail


def test_a_flip_that_half_precision_repeats_raises_no_alarm():
    """The first sum is above zero in one order and zero in the other, and no jitter changes that."""

    def layer(added):
        return lambda a, b, scale: (added(a.half(), b.half(), 1e-4).relu() * scale.half()).float()

    torch.manual_seed(0)
    a, b = torch.rand(64, 32) + 1, torch.zeros(64, 32)
    a[0, 0], b[0, 0] = 1.001, -1.001
    args = a, b, torch.randn(32)
    exact, rounded = layer(lambda a, b, c: a + b + c), layer(lambda a, b, c: a + (b + c))
    cell = judged(exact, [x.requires_grad_() for x in args], swapped_for(rounded))
    assert cell.verdict == "ok", cell.detail
