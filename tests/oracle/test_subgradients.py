import pytest
import torch

from planting import judged, leaf, swapped_for


def with_slope(value, slope, x):
    return value.detach() + slope * (x - x.detach())


def relu_choosing(at_zero):
    return lambda x: with_slope(x.relu(), torch.where(x == 0, at_zero, (x > 0).float()), x)


def half_zeros(*shape):
    return (torch.randn(*shape) * (torch.rand(*shape) < 0.5)).requires_grad_()


@pytest.mark.parametrize("size", [6, 5000])
@pytest.mark.parametrize(("slope", "verdict"), [(0.5, "ok"), (1.0, "ok"), (1.1, "wrong"), (-0.1, "wrong")])
def test_only_slopes_between_the_two_sides_pass(size, slope, verdict):
    assert judged(torch.relu, (half_zeros(size),), swapped_for(relu_choosing(slope))).verdict == verdict


def test_kinks_that_add_up_in_one_weight_pass():
    args = half_zeros(200, 4).detach(), torch.zeros(4, requires_grad=True)
    assert (
        judged(lambda x, b: (x + b).relu(), args, swapped_for(lambda x, b: relu_choosing(1.0)(x + b))).verdict
        == "ok"
    )


@pytest.mark.parametrize("size", [2, 3000])
@pytest.mark.parametrize(
    ("shares", "verdict"), [((1, 0), "ok"), ((0.3, 0.7), "ok"), ((1, 1), "wrong"), ((0.2, 0.2), "wrong")]
)
def test_the_shares_of_a_tie_must_add_up_to_one(size, shares, verdict):
    a = leaf(size)

    def other(a, b):
        tied = a == b
        from_a = with_slope(a.maximum(b), torch.where(tied, shares[0], (a > b).float()), a)
        return from_a + torch.where(tied, shares[1], (b > a).float()) * (b - b.detach())

    assert (
        judged(torch.maximum, (a, a.detach().clone().requires_grad_()), swapped_for(other)).verdict == verdict
    )


@pytest.mark.parametrize(
    ("shares", "verdict"),
    [([0, 0, 0, 1.0, 0], "ok"), ([0.5, 0, 0.5, 0.5, 0], "wrong"), ([0, 1.0, 0, 0, 0], "wrong")],
)
def test_a_tie_of_many_may_go_to_any_of_its_members(shares, verdict):
    x = torch.tensor([2.0, 1.0, 2.0, 2.0, 2.0], requires_grad=True)

    def other(x):
        at_tie = x.amax().detach() + (torch.tensor(shares) * (x - x.detach())).sum()
        return at_tie if x[0] == x[2] else x.amax()

    assert judged(torch.amax, (x,), swapped_for(other)).verdict == verdict


def test_a_kink_does_not_excuse_a_fault_elsewhere():
    def other(x):
        return with_slope(x.relu(), torch.where(x >= 0, 1.0, 0.0) + 0.001 * (x > 0), x)

    assert judged(torch.relu, (half_zeros(30),), swapped_for(other)).verdict == "wrong"


def test_a_kink_in_forces_that_the_forward_returns_passes():
    def forces(activation):
        return lambda x: torch.func.grad(lambda x: activation(x).sum())(x)

    assert (
        judged(forces(torch.relu), (half_zeros(8).detach(),), swapped_for(forces(relu_choosing(1.0)))).verdict
        == "ok"
    )
