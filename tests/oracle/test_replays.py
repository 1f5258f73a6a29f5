"""Cases that raise under other arithmetic, and ops that take no dispatch mode."""

import pytest
import torch
from torch import nn

from planting import judged, leaf, tampering


def one_step_up(fn):
    """A backend that rounds otherwise."""
    return lambda x: fn(x * (1 + torch.finfo(x.dtype).eps))


def log_determinant(x):
    """A Gaussian process with so little jitter that coarser rounding leaves no Cholesky factor."""
    kernel = (-((x[:, None] - x) ** 2) / 2).exp() + 3e-6 * torch.eye(len(x))
    return torch.linalg.cholesky(kernel).diagonal().log().sum()


def checked_softmax(x):
    shares = x.softmax(-1)
    assert (shares.sum(-1) - 1).abs().max() < 5e-7
    return shares


@pytest.mark.parametrize(("fn", "shape"), [(log_determinant, (30,)), (checked_softmax, (64, 10))])
def test_rounding_is_measured_at_the_inputs_where_coarser_ops_raise(fn, shape):
    cell = judged(fn, (leaf(*shape),), one_step_up)
    assert not cell.verdict.is_fault, cell.detail
    assert any("only its arguments and weights were rounded" in note for note in cell.notes)


def test_a_fault_is_caught_where_coarser_ops_raise():
    assert judged(checked_softmax, (leaf(64, 10),), one_step_up).verdict == "ok"
    assert judged(checked_softmax, (leaf(64, 10),), tampering(lambda g: g * 1.001)).verdict == "wrong"


def test_no_backend_is_blamed_where_eager_refuses_any_other_rounding():
    given = leaf(64)
    values = given.tolist()

    def exacting(x):
        if (x * 1).tolist() != values:
            raise ValueError("not these values")
        return x.sin()

    cell = judged(exacting, (given,), tampering(lambda g: g * 1.001))
    assert cell.verdict == "inconclusive" and "not these values" in cell.detail


class Branching(nn.Module):
    """`torch.cond` needs Dynamo even in eager, to find the weights that its branches close over."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        return torch.cond(x.sum() > -99, lambda x: self.layer(x).sin(), lambda x: self.layer(x).cos(), (x,))


def test_the_weights_in_the_branches_of_a_cond_are_judged():
    cell = judged(Branching(), (leaf(3, 4),), "aot_eager")
    assert cell.verdict == "ok" and set(cell.evidence["judged"]) == {"x", "layer.weight", "layer.bias"}
    assert judged(Branching(), (leaf(3, 4),), tampering(lambda g: g * 1.001)).verdict == "wrong"
