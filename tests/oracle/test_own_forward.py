import pytest
import torch
from torch.nn import functional

from planting import judged, leaf, swapped_for, tampering, tap


def noisy(x, w):
    return functional.dropout(torch.tanh(x @ w), 0.3) + 0.1 * torch.randn(len(x), 1)


def with_other_draws(fn):
    def call(*args):
        torch.rand(3)
        return fn(*args)

    return call


@pytest.fixture
def args():
    return leaf(32, 8), leaf(8, 16, scale=0.3)


def test_other_draws_pass_when_the_gradient_matches_them(args):
    cell = judged(noisy, args, with_other_draws)
    assert cell.verdict == "ok"
    assert any("own forward" in note for note in cell.notes)


@pytest.mark.parametrize("factor", [0.0, 1.01])
def test_a_wrong_gradient_shows_under_other_draws(args, factor):
    cell = judged(noisy, args, lambda fn: with_other_draws(tampering(lambda g: g * factor, 1)(fn)))
    assert cell.verdict.is_silent_fault
    assert "gradient for w" in cell.detail


def test_a_mask_drawn_again_for_the_backward_is_wrong():
    def other(x):
        torch.rand(3)
        return functional.dropout(x.detach(), 0.5) + tap(x - x.detach(), lambda g: functional.dropout(g, 0.5))

    assert judged(lambda x: functional.dropout(x, 0.5), (leaf(64),), swapped_for(other)).verdict == "wrong"


def test_a_forward_with_another_distribution_is_wrong():
    unscaled = with_other_draws(lambda x: x * (torch.rand_like(x) < 0.5))
    assert (
        judged(lambda x: functional.dropout(x, 0.5), (leaf(500),), swapped_for(unscaled)).verdict == "wrong"
    )


def test_with_the_same_draws_a_small_error_in_the_output_is_wrong(args):
    assert judged(noisy, args, lambda fn: lambda *a: fn(*a) * 1.001).verdict == "wrong"


def test_an_output_that_no_draw_reaches_is_still_held_to_eager():
    def fn(x, scale=1.0):
        return functional.dropout(x, 0.5), x.sin() * scale

    assert judged(fn, (leaf(40),), swapped_for(with_other_draws(lambda x: fn(x, 1.001)))).verdict == "wrong"


def test_a_random_straight_through_estimator_raises_no_alarm():
    def fn(logits):
        return functional.gumbel_softmax(logits, hard=True)

    assert not judged(fn, (leaf(16, 5),), with_other_draws).verdict.is_fault


def test_buffers_downstream_of_other_draws_raise_no_alarm():
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.BatchNorm1d(8))
    assert judged(model, (torch.randn(32, 4),), with_other_draws, "switch").verdict == "ok"


def test_draws_that_show_only_in_the_gradient_raise_no_alarm():
    def fn(x):
        noise = torch.randn(30)
        return x.sin() + noise * (x - x.detach())

    assert not judged(fn, (leaf(30),), with_other_draws).verdict.is_fault


@pytest.mark.parametrize(("factor", "verdict"), [(1, "ok"), (1.5, "wrong")])
def test_infinite_outputs_are_left_out_of_the_slope(factor, verdict):
    def policy(scores):
        allowed = torch.tensor([True, False, True, True, True])
        return torch.nn.functional.dropout(scores, 0.25).masked_fill(~allowed, -torch.inf).log_softmax(-1)

    def with_other_draws(scores):
        torch.rand(1)
        return policy(tap(scores, lambda g: g * factor))

    torch.manual_seed(3)
    assert judged(policy, (leaf(4, 5),), swapped_for(with_other_draws)).verdict == verdict


def test_a_loss_that_another_draw_brings_near_eagers_is_no_sign_of_the_same_draw():
    def loss(x, turn=0):
        mask = (torch.rand(64) > 0.5).float()
        # The two masks keep as many values, and the values are nearly equal.
        return (x * mask.roll(turn)).sum()

    x = (1 + torch.randn(64) / 1000).requires_grad_()
    cell = judged(loss, (x,), swapped_for(lambda x: loss(x, turn=1)))
    assert not cell.verdict.is_fault, cell.detail
