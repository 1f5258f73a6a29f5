"""A pass needs a judged tensor, and gradients without NaN."""

import pytest
import torch
from torch import nn

import gradgauge
from commands import write_case
from gradgauge.cli import main
from planting import judged, leaf, tap

MASKED_ROOT = """
class Net(torch.nn.Linear):
    def forward(self, x):
        h = super().forward(x)
        harmless = torch.where(h > 0, h.detach().log(), 0)
        return torch.where(h > 0, h.sqrt(), h) + harmless

def case():
    return Net(4, 4), (torch.randn(6, 4),)
"""


def test_nan_in_a_weights_gradient_is_the_first_thing_printed_with_its_op(tmp_path, capsys):
    path = write_case(tmp_path, MASKED_ROOT)
    assert main(["check", str(path), "--backend", "aot_eager", "--probe", "first_order", "--no-timing"]) == 1
    printed = capsys.readouterr().out
    assert "NaN in the gradient for weight" in printed.splitlines()[0]
    assert printed.splitlines()[0].endswith("comes from sqrt at model.py:7.")
    assert "is right" not in printed


def test_a_nan_that_a_backward_makes_is_blamed_on_that_op():
    cell = judged(lambda x: (x - x.detach()).square().sum().sqrt(), (leaf(3),))
    assert cell.verdict == "inconclusive"
    assert "comes from the backward of pow at test_nans.py" in cell.detail


def test_a_cell_that_judged_no_tensor_is_no_pass():
    case = gradgauge.Case(
        nn.Sequential(nn.Linear(4, 4), nn.Softmax(-1)), (torch.randn(8, 4),), loss=torch.sum
    )

    def doubling(fn):
        return lambda x: tap(fn(x), lambda g: 2 * g)

    with pytest.raises(AssertionError, match=r"no judged cell.*zero within rounding"):
        gradgauge.assert_gradients(case, backends=[doubling], probes="first_order", isolate=False)
